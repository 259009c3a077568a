//! All the arrays of a file at once.

use std::path::Path;

use einstream_quant::Encoder;
use einstream_store::{Archive, Location, Member};
use einstream_tensor::{DType, ErrorKind, Layout, Reduction, Result, Unary, ViewMut};

use super::reader::{Passes, Reader};
use super::storing::{SectionWriter, stored_len};
use super::{Quantization, Quantizer};
use crate::tensor::Tensor;

/// One array of a model. They are opened one at a time, because a model may have more than a process
/// can hold open.
struct Entry {
    location: Location,
    /// Its name in the new file, which has no leading slash.
    name: String,
}

fn entries(path: &Path) -> Result<Vec<Entry>> {
    let entry = |name: Option<String>| Entry {
        location: Location::new(path, name.as_deref()),
        name: name.as_deref().map_or("result", |name| name.trim_start_matches('/')).to_owned(),
    };
    Ok(einstream_store::names(path)?.into_iter().map(entry).collect())
}

impl Quantizer {
    /// Quantizes each array of finite floats with two axes or more in the file `source`, and copies the
    /// others, into a new file. Returns each array's name and how it is quantized.
    pub fn write_model(
        &self,
        source: &Path,
        destination: &Path,
    ) -> Result<Vec<(String, Option<Quantization>)>> {
        self.check()?;
        Archive::check(destination, self.options.overwrite)?;
        let entries = entries(source)?;
        let passes = self.passes()?;

        // The new file's header gives the size of every array, so all are surveyed before any is written.
        let mut members = Vec::new();
        let mut encoders = Vec::new();
        for Entry { location, name } in &entries {
            let tensor = Tensor::open(location)?;
            let encoder = self.survey_if_weights(&tensor, &passes)?;
            let (dtype, shape) = match &encoder {
                Some(encoder) => (DType::U8, vec![stored_len(&encoder.descriptor())]),
                None => (tensor.dtype(), tensor.shape().into()),
            };
            members.push(Member { name: name.clone(), dtype, shape });
            encoders.push(encoder);
        }

        let archive = Archive::begin(destination, members, source, self.options.overwrite)?;
        let mut written = Vec::new();
        for (index, (entry, encoder)) in entries.into_iter().zip(encoders).enumerate() {
            let tensor = Tensor::open(&entry.location)?;
            let quantization = archive.fill(index, |sink| match encoder {
                Some(encoder) => {
                    let reader = &mut Reader::new(&tensor, &passes);
                    SectionWriter::stream(sink, encoder, reader, &passes.pass).map(Some)
                }
                None => passes.copy(&tensor, sink).map(|()| None),
            })?;
            written.push((entry.name, quantization));
        }
        archive.commit()?;
        Ok(written)
    }

    /// The encoder for `tensor`, or `None` if it is to be copied as it is.
    fn survey_if_weights(&self, tensor: &Tensor<'_>, passes: &Passes) -> Result<Option<Encoder>> {
        let dtype = tensor.dtype();
        if tensor.shape().len() < 2 || dtype.is_exact() || dtype.is_complex() {
            return Ok(None);
        }
        let outcome = self.survey(&mut Reader::new(tensor, passes), passes);
        match outcome {
            Ok(encoder) => Ok(Some(encoder)),
            Err(error) if error.kind() != ErrorKind::Stopped && is_mask(tensor, passes) => Ok(None),
            Err(error) => Err(tensor.blamed(error)),
        }
    }

    /// Writes all the arrays of the file `source` to a new one, the quantized ones as `dtype` or else as
    /// the floats that they were made from. The scheme plays no part.
    pub fn dequantize_model(
        &self,
        source: &Path,
        destination: &Path,
        dtype: Option<DType>,
    ) -> Result<()> {
        let entries = entries(source)?;
        let mut members = Vec::new();
        for Entry { location, name } in &entries {
            let tensor = Tensor::open(location)?;
            let is_coded =
                tensor.array().is_some_and(|array| array.info().encoded_millibytes.is_some());
            let dtype = dtype.filter(|_| is_coded).unwrap_or(tensor.dtype());
            members.push(Member { name: name.clone(), dtype, shape: tensor.shape().into() });
        }
        let passes = Passes::new(&self.options, self.progress.clone())?;
        let archive = Archive::begin(destination, members, source, self.options.overwrite)?;
        for (index, entry) in entries.iter().enumerate() {
            archive.fill(index, |sink| passes.copy(&Tensor::open(&entry.location)?, sink))?;
        }
        archive.commit()
    }
}

/// Whether `tensor` has an infinity and no NaN, as an attention mask does.
fn is_mask(tensor: &Tensor<'_>, passes: &Passes) -> bool {
    let largest = || -> Result<f64> {
        let all_axes: Vec<usize> = (0..tensor.shape().len()).collect();
        let largest = tensor.unary(Unary::Abs).reduce(Reduction::Max, &all_axes)?;
        let mut value = 0.0_f64;
        let layout = Layout::row_major(DType::F64, &[]);
        let view = ViewMut { bytes: bytemuck::bytes_of_mut(&mut value), layout };
        let computation = largest.astype(DType::F64).computation();
        passes.session().compute_into(&computation, view, passes.charged_bytes())?;
        Ok(value)
    };
    largest().is_ok_and(|value| value == f64::INFINITY)
}
