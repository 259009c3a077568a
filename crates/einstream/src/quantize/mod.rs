//! Quantization: making, storing and calibrating tensors of codes with scales.

mod calibrator;
mod model;
mod quantizer;
mod reader;
mod storing;
mod summary;
mod tensor;

pub use calibrator::Calibrator;
pub use model::dequantize_model;
pub use quantizer::Quantizer;
pub use summary::Quantization;
pub use tensor::QuantizedTensor;
