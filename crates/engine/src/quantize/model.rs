//! All the arrays of a file at once.

use std::path::{Path, PathBuf};

use einstream_quant::ggml::Squares;
use einstream_quant::{Encoder, Format, Scheme};
use einstream_store::bytes::Kind;
use einstream_store::{Archive, Location, Member};
use einstream_tensor::{
    DType, Error, ErrorKind, Layout, Message, OptionName, Reduction, Result, Unary, ViewMut,
    message,
};

use super::reader::{Passes, Reader};
use super::rules::{Rule, rule_for};
use super::storing::{SectionWriter, stored_len};
use super::{Quantization, Quantizer};
use crate::tensor::Tensor;

/// One array of a model. They are opened one at a time, because a model may have more than a process
/// can hold open.
pub(super) struct Entry {
    pub location: Location,
    /// Its name in the new file, which has no leading slash.
    pub name: String,
}

fn entries(file: &Location) -> Result<Vec<Entry>> {
    let entry = |name: Option<String>| Entry {
        location: file.at(file.path(), name.as_deref()),
        name: name.as_deref().map_or("result", |name| name.trim_start_matches('/')).to_owned(),
    };
    Ok(einstream_store::names(file)?.into_iter().map(entry).collect())
}

/// What stands for the model at `location`: that itself, unless it is a folder such as a hub's, with the model in it.
pub fn model_file(location: &Location) -> Result<Location> {
    let path = location.path();
    let mut files: Vec<PathBuf> = Vec::new();
    // What cannot be listed is no folder, or says why it cannot be read when it is opened.
    _ = location.folder()?.list(path, &mut |name, kind| {
        files.extend((kind == Kind::Object && !name.starts_with('.')).then(|| path.join(name)));
        Ok(())
    });
    files.sort();
    // An index stands for its files, and the first part of a GGUF model for the others.
    let is_later_part = |name: &str| name.contains("-of-") && !name.contains("-00001-of-");
    for ending in [".safetensors.index.json", "model.safetensors", ".safetensors", ".gguf"] {
        let matches = |file: &&PathBuf| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            name.ends_with(ending) && !(ending == ".gguf" && is_later_part(&name))
        };
        match files.iter().filter(matches).collect::<Vec<_>>()[..] {
            [] => {}
            [only] => return Ok(location.at(only, location.name())),
            [first, second, ..] => {
                let [path, first, second] = [path, first, second].map(Path::display);
                return Err(Error::request(format!(
                    "{path} has several models, such as {first} and {second}; give one of them"
                )));
            }
        }
    }
    Ok(location.clone())
}

/// What became of a model.
#[derive(Default)]
pub struct WrittenModel {
    /// Each array's name, and how it is quantized unless it was copied.
    pub arrays: Vec<(String, Option<Quantization>)>,
    /// What the user should know.
    pub warnings: Vec<Message>,
    /// The size of all the arrays in the new file.
    pub bytes: u64,
    /// The same in the old one.
    pub source_bytes: u64,
    /// Their elements.
    pub elements: u64,
    /// Of those that are quantized.
    pub(super) squares: Squares,
}

impl WrittenModel {
    /// The relative error of all the quantized arrays together, in the Frobenius norm.
    pub fn error(&self) -> f64 {
        self.squares.error()
    }

    /// Logs its warnings.
    pub fn log_warnings(&self) {
        self.warnings.iter().for_each(|warning| log::warn!("{warning}"));
    }

    pub(super) fn count_members(&mut self, members: &[Member]) {
        let bytes = |member: &Member| member.shape.iter().product::<usize>() * member.dtype.size();
        self.bytes = members.iter().map(bytes).sum::<usize>() as u64;
    }

    pub(super) fn add_array(
        &mut self,
        name: &str,
        source: &Tensor<'_>,
        quantization: Option<Quantization>,
    ) {
        self.elements += source.shape().iter().product::<usize>() as u64;
        if let Some(array) = source.array() {
            self.source_bytes += (array.info().bytes() * array.info().stored_ratio()) as u64;
        }
        self.arrays.push((name.into(), quantization));
    }
}

impl Quantizer {
    /// Quantizes each array of finite floats with two axes or more in the file or the folder `source`, and copies
    /// the others, into a new file.
    pub fn write_model(&self, source: &Location, destination: &Path) -> Result<WrittenModel> {
        self.check()?;
        Archive::check(destination, self.options.overwrite)?;
        let source = &model_file(source)?;
        let entries = entries(source)?;
        let mut model = if Archive::is_gguf(destination) {
            self.write_gguf(source, &entries, destination)?
        } else if self.importances.is_some() {
            return Err(Error::request(message!(
                OptionName::Imatrix,
                " is for writing a .gguf file"
            )));
        } else {
            self.write_own_layout(source, &entries, destination)?
        };
        for Rule { pattern, .. } in &self.rules {
            if !entries.iter().any(|entry| pattern.matches(&entry.name)) {
                model.warnings.push(format!("no array's name matches the rule '{pattern}'").into());
            }
        }
        Ok(model)
    }

    /// The quantizer for the array `name`, unless a rule has it copied.
    fn for_array(&self, name: &str) -> Option<Self> {
        let Some(rule) = rule_for(&self.rules, name) else { return Some(self.clone()) };
        let format = rule.format?;
        // These two have their own way to share scales.
        let inherited_per =
            self.scheme.per.filter(|_| !matches!(format, Format::Rotated | Format::Mixed));
        let scheme = Scheme {
            format: Some(format),
            per: rule.per.or(inherited_per),
            bits: None,
            ..self.scheme.clone()
        };
        Some(Self { scheme, max_error: None, ..self.clone() })
    }

    fn write_own_layout(
        &self,
        source: &Location,
        entries: &[Entry],
        destination: &Path,
    ) -> Result<WrittenModel> {
        let passes = self.passes()?;
        // The new file's header gives the size of every array, so all are surveyed before any is written.
        let mut members = Vec::new();
        let mut encoders = Vec::new();
        for Entry { location, name } in entries {
            let tensor = Tensor::open(location)?;
            let encoder = match self.for_array(name) {
                Some(quantizer) => quantizer.survey_if_weights(&tensor, &passes)?,
                None => None,
            };
            members.push(match &encoder {
                Some(encoder) => Member::new(name, DType::U8, &[stored_len(&encoder.descriptor())]),
                None => Member::new(name, tensor.dtype(), tensor.shape()),
            });
            encoders.push(encoder);
        }

        let mut model = WrittenModel::default();
        model.count_members(&members);
        let archive = Archive::begin(destination, members, source, self.options.overwrite)?;
        // Each with its error.
        let mut ruined = Vec::new();
        for (index, (Entry { location, name }, encoder)) in entries.iter().zip(encoders).enumerate()
        {
            let tensor = Tensor::open(location)?;
            let descriptor = archive.fill(index, |sink| match encoder {
                Some(encoder) => {
                    let reader = &mut Reader::new(&tensor, &passes);
                    SectionWriter::stream(sink, encoder, reader, &passes.pass).map(Some)
                }
                None => passes.copy(&tensor, sink).map(|()| None),
            })?;
            let quantization = descriptor.as_ref().map(Quantization::of);
            if let Some((descriptor, quantization)) = descriptor.zip(quantization.as_ref()) {
                let error = descriptor.error.unwrap_or(0.0);
                model.squares.add(Squares {
                    errors: (error * descriptor.norm).powi(2),
                    values: descriptor.norm.powi(2),
                });
                let advice = self
                    .for_array(name)
                    .and_then(|quantizer| quantizer.advice(&tensor, quantization));
                ruined.extend(advice.map(|advice| (error, name, advice)));
            }
            model.add_array(name, &tensor, quantization);
        }
        archive.commit()?;
        let count = ruined.len();
        if let Some((_, name, advice)) = ruined.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)) {
            let preface = if count == 1 {
                format!("{name}: ")
            } else {
                format!("{name}, the worst of {count}: ")
            };
            model.warnings.push(Message::from(preface).then(advice));
        }
        Ok(model)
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
        source: &Location,
        destination: &Path,
        dtype: Option<DType>,
    ) -> Result<()> {
        let source = &model_file(source)?;
        let entries = entries(source)?;
        let mut members = Vec::new();
        for Entry { location, name } in &entries {
            let tensor = Tensor::open(location)?;
            let is_coded =
                tensor.array().is_some_and(|array| array.info().encoded_millibytes.is_some());
            let dtype = dtype.filter(|_| is_coded).unwrap_or(tensor.dtype());
            members.push(Member::new(name, dtype, tensor.shape()));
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
