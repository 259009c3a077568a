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
        let bits = |own: Descriptor| 8.0 * own.bytes() as f64 / own.count().max(1) as f64;
        self.describe(scheme).map_or(f64::INFINITY, bits)
    }

    fn error(&mut self, scheme: &Scheme) -> Result<f64> {
        error_of(scheme, self.input, self.host)
    }

    fn estimate(&mut self, scheme: &Scheme) -> Result<f64> {
        let own = self.describe(scheme)?;
        let Some(sample) = &mut self.sample else { return self.error(scheme) };
        // The sample's rows are runs of the stored order, so every group is a block of them.
        let per = Some(if own.block > SAMPLE[1] {
            Per::Tensor
        } else {
            Per::Block { len: own.block, axis: -1 }
        });
        error_of(
            &Scheme { per, importance: None, statistics: None, ..scheme.clone() },
            sample,
            self.host,
        )
    }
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
pub fn choose(base: &Scheme, goal: Goal, input: &mut dyn Input, host: impl Host) -> Result<Scheme> {
    let host: &dyn Host = &host; // SHIM
    let (shape, dtype) = (input.shape().to_vec(), input.dtype());
    let plain = Descriptor::new(Format::Int8, &shape, dtype, base.per.unwrap_or(Per::Tensor))?;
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
    let mut fixed: Vec<(f64, Scheme)> =
        candidates(base).into_iter().map(|scheme| (chooser.bits(&scheme), scheme)).collect();
    fixed.retain(|(bits, scheme)| {
        bits.is_finite() && (scheme.importance.is_none() || scheme.per != Some(Per::Tensor))
    });
    fixed.sort_by(|a, b| a.0.total_cmp(&b.0));
    let rotated = rotated::RATES.map(|rate| Scheme {
        format: Some(Format::Rotated),
        rate: Some(rate),
        bits: None,
        ..base.clone()
    });
    let rotated: Vec<_> = rotated
        .map(|scheme| (chooser.bits(&scheme), scheme))
        .filter(|own| own.0.is_finite())
        .collect();
    match goal {
        Goal::Bits(limit) => most_accurate(&mut chooser, limit, fixed, rotated),
        Goal::Error(limit) => smallest(&mut chooser, limit, fixed, &rotated),
    }
}

fn most_accurate(
    chooser: &mut Chooser<'_>,
    limit: f64,
    fixed: Vec<(f64, Scheme)>,
    rotated: Vec<(f64, Scheme)>,
) -> Result<Scheme> {
    let least = fixed.first().into_iter().chain(rotated.first()).min_by(|a, b| a.0.total_cmp(&b.0));
    let least = least.map(|least| chooser.describe(&least.1)).ok_or_else(no_format)??;
    let rotated = rotated.into_iter().rfind(|own| own.0 <= limit).map(|own| own.1);
    let mut best: Option<(f64, Scheme)> = None;
    for scheme in
        fixed.into_iter().filter(|own| own.0 <= limit).map(|own| own.1).chain(rotated.clone())
    {
        let error = chooser.estimate(&scheme)?;
        if best.as_ref().is_none_or(|best| error < best.0) {
            best = Some((error, scheme));
        }
    }
    let best = best.ok_or_else(|| scheme::too_few(limit, &least))?.1;
    // A sample may miss the outliers that spoil the others, but they do not spoil this.
    match rotated.filter(|_| best.format != Some(Format::Rotated) && chooser.sample.is_some()) {
        Some(rotated) if chooser.error(&rotated)? < chooser.error(&best)? => Ok(rotated),
        _ => Ok(best),
    }
}

fn smallest(
    chooser: &mut Chooser<'_>,
    limit: f64,
    fixed: Vec<(f64, Scheme)>,
    rotated: &[(f64, Scheme)],
) -> Result<Scheme> {
    let (mut low, mut high) = (0, rotated.len());
    while low < high {
        let middle = (low + high) / 2;
        if chooser.estimate(&rotated[middle].1)? <= limit {
            high = middle
        } else {
            low = middle + 1
        }
    }
    let mut found = None;
    while let Some(own) = rotated.get(low).filter(|_| found.is_none()) {
        let error = chooser.error(&own.1)?;
        found = (error <= limit).then_some(own);
        // Each bit halves the error.
        low += (16.0 * (error / limit).log2()).clamp(1.0, 256.0) as usize;
    }
    for (_, scheme) in fixed.into_iter().filter(|own| found.is_none_or(|found| own.0 <= found.0)) {
        if chooser.estimate(&scheme)? <= 1.05 * limit && chooser.error(&scheme)? <= limit {
            return Ok(scheme);
        }
    }
    found.map(|found| found.1.clone()).ok_or_else(|| {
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
