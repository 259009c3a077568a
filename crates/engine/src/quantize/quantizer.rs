//! Quantizing one tensor, into memory or into a file.

use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;

use einstream_quant::{Encoder, Format, Goal, Per, Quantized, Scheme, choose};
use einstream_store::Location;
use einstream_tensor::{DType, Error, ErrorKind, Message, OptionName, Result, message};

use super::reader::{Passes, Reader};
use super::storing::{self, SectionWriter};
use super::{Quantization, Rule};
use crate::options::Options;
use crate::tensor::{Operand, Tensor};

/// In less, a slab, its codes and one thread's tables do not fit.
const MIN_BUDGET_MIB: usize = 2;

/// Hears the share of the present pass that is done. It stops the work by breaking.
pub type SharedProgress = Arc<dyn Fn(f64) -> ControlFlow<()> + Send + Sync>;

/// A way to quantize, for any number of tensors. It is checked when it is used.
#[derive(Clone, Default)]
pub struct Quantizer {
    /// The format, and how its scales are found.
    pub scheme: Scheme,
    /// The relative error to stay under, if that is to choose the format.
    pub max_error: Option<f64>,
    /// For a model: formats for some of its arrays. The first rule that matches counts.
    pub rules: Vec<Rule>,
    /// For a GGUF model: llama.cpp's importance matrix.
    pub importances: Option<PathBuf>,
    /// Of these, `memory`, `threads` and `overwrite` apply.
    pub options: Options,
    /// Who hears how far it is.
    pub progress: Option<SharedProgress>,
}

impl Quantizer {
    /// An error unless its parts agree with each other.
    pub fn check(&self) -> Result<()> {
        self.scheme.check()?;
        self.goal().map(drop)
    }

    /// Quantizes a tensor, or the array at a location, into memory. The codes do not count against
    /// the budget.
    pub fn quantize(&self, operand: Operand<'_>) -> Result<Quantized> {
        let tensor = operand.resolve_present(DType::F64)?;
        let encode = || {
            let passes = self.passes()?;
            let reader = &mut Reader::new(&tensor, &passes);
            Quantized::encode(&self.settled_scheme(reader, &passes)?, reader, &passes.pass)
        };
        encode().map_err(|error| tensor.blamed(error))
    }

    /// Quantizes a tensor of any size into a file, where it appears only when it is whole.
    pub fn write_to(&self, operand: Operand<'_>, location: &Location) -> Result<Tensor<'static>> {
        let tensor = operand.resolve_present(DType::F64)?;
        let overwrite = self.options.overwrite;
        // A refusal of the output comes before the passes over the data.
        storing::destination(location, 1, overwrite)?;
        let passes = self.passes()?;
        let reader = &mut Reader::new(&tensor, &passes);
        let encoder = self.survey(reader, &passes).map_err(|error| tensor.blamed(error))?;
        storing::store(location, &encoder.descriptor(), overwrite, |sink| {
            SectionWriter::stream(sink, encoder, reader, &passes.pass).map(drop)
        })
    }

    /// What to tell the user if this has ruined `tensor`, and another setting would not have.
    pub fn advice(&self, tensor: &Tensor<'_>, outcome: &Quantization) -> Option<Message> {
        /// An error that no model survives.
        const RUINOUS_ERROR: f64 = 0.2;
        /// Normal values in blocks of 32 have about this error times 2 to the minus bits.
        const BLOCK_ERROR: f64 = 1.4;
        let Scheme { format, scales, statistics, bits, .. } = &self.scheme;
        let &Quantization { per, error, .. } = outcome;
        let with_blocks = BLOCK_ERROR * 0.5f64.powf(outcome.bits);
        let is_chosen =
            format.is_some() && scales.is_none() && statistics.is_none() && bits.is_none();
        let has_short_blocks =
            outcome.format == Format::Rotated || matches!(per, Per::Block { len: ..=64, .. });
        let is_matrix = matches!(tensor.shape(), [_, .., columns] if *columns >= 32);
        let error = error.filter(|&error| error > RUINOUS_ERROR.max(2.0 * with_blocks))?;
        let percent = 100.0 * error;
        let format = outcome.format;
        (is_chosen && is_matrix && !has_short_blocks).then(|| {
            message!(
                "{format} per {per} leaves an error of {percent:.0}%; use ",
                OptionName::Per.set_to("block:32"),
                ", or in place of the format ",
                OptionName::Bits.set_to_number(outcome.bits + 0.5)
            )
        })
    }

    pub(super) fn passes(&self) -> Result<Passes> {
        let passes = Passes::new(&self.options, self.progress.clone())?;
        if passes.session().budget_bytes() < MIN_BUDGET_MIB << 20 {
            let refusal = message!(
                "that memory budget is too small to quantize; it needs ",
                OptionName::Memory.set_to(format_args!("{MIN_BUDGET_MIB}MiB")),
                " or more"
            );
            return Err(Error::of_kind(ErrorKind::Memory, refusal));
        }
        Ok(passes)
    }

    /// Makes the passes over `reader` that find its format and its scales.
    pub(super) fn survey(&self, reader: &mut Reader<'_>, passes: &Passes) -> Result<Encoder> {
        Encoder::new(&self.settled_scheme(reader, passes)?, reader, &passes.pass)
    }

    /// The scheme, with a format that meets any goal on `reader`.
    fn settled_scheme(&self, reader: &mut Reader<'_>, passes: &Passes) -> Result<Scheme> {
        self.scheme.check()?;
        match self.goal()? {
            // Feedback would raise the very error that is to be met.
            Some(goal @ Goal::Error(_)) => choose(
                &Scheme { covariance: None, ..self.scheme.clone() },
                goal,
                reader,
                &passes.pass,
            ),
            Some(goal) => choose(&self.scheme, goal, reader, &passes.pass),
            None => Ok(self.scheme.clone()),
        }
    }

    /// What is to choose the format, unless the user has.
    fn goal(&self) -> Result<Option<Goal>> {
        use OptionName::{Bits, Format as FormatOption, Rtol};
        let refuse = |why: Message| Err(Error::request(why));
        match (self.scheme.format, self.scheme.bits, self.max_error) {
            (None, None, None) => refuse(message!(
                "give a ",
                FormatOption,
                ", or ",
                Bits,
                " or ",
                Rtol,
                " to choose one"
            )),
            (_, Some(_), Some(_)) => refuse(message!("give ", Bits, " or ", Rtol, ", not both")),
            (_, _, Some(error)) if !(error >= 0.0 && error.is_finite()) => {
                refuse(message!(Rtol, " must be a number that is not negative"))
            }
            (None | Some(Format::Rotated), _, Some(error)) => Ok(Some(Goal::Error(error))),
            (None, Some(bits), _) => Ok(Some(Goal::Bits(bits))),
            // For these two formats, the bits are a size and not a goal.
            (Some(Format::Rotated | Format::Mixed), _, None) | (_, None, None) => Ok(None),
            _ => refuse(message!(
                Bits,
                " and ",
                Rtol,
                " choose the format; leave out ",
                FormatOption,
                ", or the goal"
            )),
        }
    }
}
