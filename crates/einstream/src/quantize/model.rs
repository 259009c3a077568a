//! All the arrays of a file at once.

use std::path::Path;

use einstream_quant::Encoder;
use einstream_store::{Archive, Member};

use super::reader::{Limits, Reader};
use super::storing::{stored_len, stream};
use super::{Quantization, Quantizer};
use crate::{DType, Einsum, ErrorKind, Location, Result, Tensor};

/// Each array's location, and its name without a leading slash. They are opened one at a time,
/// because a model may have more than a process can hold open.
fn arrays(path: &Path) -> Result<Vec<(Location, String)>> {
    let named = |name: Option<String>| {
        let plain =
            name.as_deref().map_or("result", |name| name.trim_start_matches('/')).to_owned();
        (Location::new(path, name.as_deref()), plain)
    };
    Ok(einstream_store::names(path)?.into_iter().map(named).collect())
}

impl Quantizer {
    /// Whether `tensor` has an infinity and no NaN, as an attention mask does.
    fn is_mask(&self, tensor: &Tensor<'_>) -> bool {
        let largest = || {
            let job = Einsum::from(tensor.abs().max(&Vec::from_iter(0..tensor.shape().len()))?);
            let job = self.limits.threads.into_iter().fold(job, Einsum::threads);
            self.limits
                .memory
                .into_iter()
                .fold(job, Einsum::memory)
                .compute()?
                .tensor
                .to_vec::<f64>()
        };
        largest().is_ok_and(|own| own == [f64::INFINITY])
    }

    /// Quantizes each array of finite floats with two axes or more in the file `source`, and copies the
    /// others, into a new file. A NaN in such an array is an error. Returns each array's name and how it is quantized.
    pub fn write_model(
        &self,
        source: impl AsRef<Path>,
        destination: impl AsRef<Path>,
    ) -> Result<Vec<(String, Option<Quantization>)>> {
        let (source, destination) = (source.as_ref(), destination.as_ref());
        self.check()?;
        Archive::check(destination, self.overwrite)?;
        let arrays = arrays(source)?;
        self.limits.with_workers(|workers| {
            let (mut members, mut encoders) = (Vec::new(), Vec::new());
            for (location, name) in &arrays {
                let (tensor, name) = (Tensor::open(location)?, name.clone());
                let is_weights = tensor.shape().len() >= 2
                    && !tensor.dtype().is_exact()
                    && !tensor.dtype().is_complex();
                let reader = &mut Reader::new(tensor.clone(), &self.limits);
                let survey = || Encoder::new(&self.settled(reader, workers)?, reader, workers);
                let encoder = match is_weights.then(survey).transpose() {
                    Err(error) if error.kind() != ErrorKind::Stopped && self.is_mask(&tensor) => {
                        None
                    }
                    outcome => outcome.map_err(|error| tensor.blamed(error))?,
                };
                members.push(match &encoder {
                    Some(encoder) => Member {
                        name,
                        dtype: DType::U8,
                        shape: vec![stored_len(&encoder.descriptor())],
                    },
                    None => Member { name, dtype: tensor.dtype(), shape: tensor.shape().into() },
                });
                encoders.push(encoder);
            }
            let (archive, mut done) =
                (Archive::begin(destination, members, source, self.overwrite)?, Vec::new());
            for (index, ((location, name), encoder)) in arrays.into_iter().zip(encoders).enumerate()
            {
                let tensor = Tensor::open(location)?;
                let quantization = archive.fill(index, |sink| match encoder {
                    Some(encoder) => {
                        stream(encoder, &mut Reader::new(tensor, &self.limits), sink, workers)
                            .map(Some)
                    }
                    None => self.limits.copy(&tensor, sink).map(|()| None),
                })?;
                done.push((name, quantization));
            }
            archive.commit().map(|()| done)
        })
    }
}

/// Writes all the arrays of the file `source` to a new one, the quantized ones as `dtype` or as the
/// floats that they were made from. Of `options`, only the limits and `overwrite` apply.
#[doc(hidden)]
pub fn dequantize_model(
    source: &Path,
    destination: &Path,
    dtype: Option<DType>,
    options: &Quantizer,
) -> Result<()> {
    let (Quantizer { limits, overwrite, .. }, arrays): (_, Vec<_>) = (options, arrays(source)?);
    let member = |(location, name): &(Location, String)| {
        let tensor = Tensor::open(location)?;
        let is_coded =
            tensor.source().is_some_and(|source| source.info().encoded_millibytes.is_some());
        Ok(Member {
            name: name.clone(),
            dtype: dtype.filter(|_| is_coded).unwrap_or(tensor.dtype()),
            shape: tensor.shape().into(),
        })
    };
    let archive = Archive::begin(
        destination,
        arrays.iter().map(member).collect::<Result<_>>()?,
        source,
        *overwrite,
    )?;
    for (index, (location, _)) in arrays.iter().enumerate() {
        archive.fill(index, |sink| Limits::copy(limits, &Tensor::open(location)?, sink))?;
    }
    archive.commit()
}
