//! Picks a format for a goal: candidates are tried on a sample, and the winner on all the data.

use std::ops::Range;

use einstream_tensor::{DType, Error, OptionName, Result, message};

use crate::descriptor::Descriptor;
use crate::{
    Calibration, Encoder, Format, Host, Input, Per, Room, Scheme, Values, rotated, scheme,
    with_values,
};

/// A sample has this many runs of this many elements.
const SAMPLE: [usize; 2] = [64, 1024];

/// What a format is chosen for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// The smallest whose relative error, in the Frobenius norm, is at most this.
    Error(f64),
    /// The most accurate with at most these bits for each element, scales included.
    Bits(f64),
}

/// Runs of a tensor as the rows of a matrix.
struct Sample {
    values: Vec<f64>,
    dtype: DType,
    _room: Room,
}

impl Input for Sample {
    fn shape(&self) -> &[usize] {
        &SAMPLE
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn slab_len(&self) -> usize {
        usize::MAX
    }

    fn read(&mut self, _: &[usize], range: Range<usize>) -> Result<Values<'_>> {
        Ok(Values::F64(&self.values[range]))
    }
}

struct Chooser<'a> {
    input: &'a mut dyn Input,
    /// None if the input is small.
    sample: Option<Sample>,
    host: &'a dyn Host,
}

fn error_of(scheme: &Scheme, input: &mut dyn Input, host: &dyn Host) -> Result<f64> {
    let coded = Encoder::new(scheme, input, host)?.stream(input, host, |_, _| Ok(()))?;
    Ok(coded.error.unwrap_or(f64::INFINITY))
}

impl Chooser<'_> {
    fn describe(&self, scheme: &Scheme) -> Result<Descriptor> {
        scheme.describe(self.input.shape(), self.input.dtype())
    }

    fn bits(&self, scheme: &Scheme) -> f64 {
        let bits = |descriptor: Descriptor| {
            8.0 * descriptor.bytes() as f64 / descriptor.count().max(1) as f64
        };
        self.describe(scheme).map_or(f64::INFINITY, bits)
    }

    fn error(&mut self, scheme: &Scheme) -> Result<f64> {
        error_of(scheme, self.input, self.host)
    }

    fn estimate(&mut self, scheme: &Scheme) -> Result<f64> {
        let descriptor = self.describe(scheme)?;
        let Some(sample) = &mut self.sample else {
            // Feedback raises this error, to lower another.
            let plain = if scheme.covariance.is_some() { &scheme.unweighted() } else { scheme };
            return self.error(plain);
        };
        // The sample's rows are runs of the stored order, so every group is a block of them.
        let per = Some(if descriptor.block > SAMPLE[1] {
            Per::Tensor
        } else {
            Per::Block { len: descriptor.block, axis: -1 }
        });
        error_of(
            &Scheme { per, statistics: None, kept: Vec::new(), ..scheme.unweighted() },
            sample,
            self.host,
        )
    }
}

/// A scheme, with the bits for each value that it takes on this input.
struct Candidate {
    bits: f64,
    scheme: Scheme,
}

/// The formats of fixed size that are tried, with the options of `base`.
fn candidates(base: &Scheme) -> Vec<Scheme> {
    let blocks = [256, 64, 32].map(|len| Per::Block { len, axis: -1 });
    let formats =
        [Format::Binary, Format::Int4, Format::Nf4, Format::Int8, Format::Log8, Format::Int16];
    let pers = base.per.map_or_else(|| [&[Per::Tensor], &blocks[..]].concat(), |per| vec![per]);
    let calibration =
        base.calibration.or(Some(Calibration::Mse)).filter(|_| base.statistics.is_none());
    let with = |format, per| Scheme {
        format: Some(format),
        per: Some(per),
        calibration,
        bits: None,
        ..base.clone()
    };
    let formats = formats.into_iter().filter(|_| base.format.is_none());
    formats.flat_map(|format| pers.iter().map(move |&per| with(format, per))).collect()
}

/// `base`, with the format and the size that meet `goal` on `input`.
pub fn choose(base: &Scheme, goal: Goal, input: &mut dyn Input, host: &dyn Host) -> Result<Scheme> {
    let shape = input.shape().to_vec();
    let dtype = input.dtype();
    let plain = Descriptor::new(Format::Int8, &shape, dtype, base.per.unwrap_or(Per::Tensor))?;
    plain.clone().set_kept(&base.kept)?;
    // Refuses values that are not finite, before a sample hides where they are.
    crate::survey::ranges(&plain, input, false, host)?;
    let mut sample = None;
    if plain.count() > 2 * SAMPLE[0] * SAMPLE[1] {
        let len = SAMPLE[0] * SAMPLE[1];
        let room = host.reserve(len * size_of::<f64>(), "a sample of the input")?;
        let empty = Sample { values: Vec::with_capacity(len), dtype, _room: room };
        let values = &mut sample.insert(empty).values;
        for start in (0..SAMPLE[0])
            .map(|run| plain.count() / SAMPLE[0] * run / rotated::BLOCK * rotated::BLOCK)
        {
            let run = input.read(&plain.order, start..start + SAMPLE[1])?;
            with_values!(run, run => values.extend(run.iter().map(|&x| Into::<f64>::into(x))));
        }
    }
    let mut chooser = Chooser { input, sample, host };
    let sized = |scheme: Scheme| Candidate { bits: chooser.bits(&scheme), scheme };
    let mut fixed: Vec<Candidate> = candidates(base).into_iter().map(sized).collect();
    fixed.retain(|Candidate { bits, scheme }| {
        bits.is_finite() && (scheme.importance.is_none() || scheme.per != Some(Per::Tensor))
    });
    fixed.sort_by(|a, b| a.bits.total_cmp(&b.bits));
    let rotated = rotated::RATES.map(|rate| Scheme {
        format: Some(Format::Rotated),
        rate: Some(rate),
        bits: None,
        ..base.clone()
    });
    let rotated: Vec<_> =
        rotated.map(sized).filter(|candidate| candidate.bits.is_finite()).collect();
    match goal {
        Goal::Bits(limit) => most_accurate(&mut chooser, limit, fixed, rotated),
        Goal::Error(limit) => smallest(&mut chooser, limit, fixed, &rotated),
    }
}

/// The most accurate candidate of at most `limit` bits. Both lists are sorted by size.
fn most_accurate(
    chooser: &mut Chooser<'_>,
    limit: f64,
    fixed: Vec<Candidate>,
    rotated: Vec<Candidate>,
) -> Result<Scheme> {
    let firsts = fixed.first().into_iter().chain(rotated.first());
    let least = firsts.min_by(|a, b| a.bits.total_cmp(&b.bits)).ok_or_else(no_format)?;
    let least = chooser.describe(&least.scheme)?;
    let if_it_fits = |candidate: Candidate| (candidate.bits <= limit).then_some(candidate.scheme);
    let rotated = rotated.into_iter().rev().find_map(if_it_fits);
    let mut best: Option<Scheme> = None;
    let mut best_error = f64::INFINITY;
    for scheme in fixed.into_iter().filter_map(if_it_fits).chain(rotated.clone()) {
        let error = chooser.estimate(&scheme)?;
        if best.is_none() || error < best_error {
            best = Some(scheme);
            best_error = error;
        }
    }
    let best = best.ok_or_else(|| scheme::too_few(limit, &least))?;
    // A sample may miss the outliers that spoil the others, but they do not spoil this.
    match rotated.filter(|_| best.format != Some(Format::Rotated) && chooser.sample.is_some()) {
        Some(rotated)
            if chooser.error(&rotated.unweighted())? < chooser.error(&best.unweighted())? =>
        {
            Ok(rotated)
        }
        _ => Ok(best),
    }
}

/// The smallest candidate whose error is at most `limit`. Both lists are sorted by size.
fn smallest(
    chooser: &mut Chooser<'_>,
    limit: f64,
    fixed: Vec<Candidate>,
    rotated: &[Candidate],
) -> Result<Scheme> {
    /// The rates of `rotated` are a sixteenth of a bit apart.
    const RATES_PER_BIT: f64 = 16.0;
    /// A scheme is tried on the whole input if its error on the sample is within this of the limit.
    const SAMPLE_SLACK: f64 = 1.05;

    // Bisect on the sample, and then step up until the whole input agrees.
    let mut low = 0;
    let mut high = rotated.len();
    while low < high {
        let middle = (low + high) / 2;
        if chooser.estimate(&rotated[middle].scheme)? <= limit {
            high = middle
        } else {
            low = middle + 1
        }
    }
    let mut found = None;
    while let Some(candidate) = rotated.get(low) {
        let error = chooser.error(&candidate.scheme)?;
        if error <= limit {
            found = Some(candidate);
            break;
        }
        // Each bit halves the error.
        low += (RATES_PER_BIT * (error / limit).log2()).clamp(1.0, 256.0) as usize;
    }
    for Candidate { bits, scheme } in fixed {
        if found.is_none_or(|found| bits <= found.bits)
            && chooser.estimate(&scheme)? <= SAMPLE_SLACK * limit
            && chooser.error(&scheme)? <= limit
        {
            return Ok(scheme);
        }
    }
    found.map(|found| found.scheme.clone()).ok_or_else(|| {
        Error::request(message!(
            "no format reaches an error of {limit:e} on this tensor; raise ",
            OptionName::Rtol,
            ", or keep it as floats"
        ))
    })
}

fn no_format() -> Error {
    Error::request(message!("no format takes these options together; name a ", OptionName::Format))
}
