//! Quantization: making, storing and calibrating tensors of codes with scales.

mod calibrator;
mod quantizer;
mod tensor;

pub use calibrator::Calibrator;
pub use quantizer::Quantizer;
pub use tensor::QuantizedTensor;
