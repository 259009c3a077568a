//! The stored form: one array of bytes, whose layout `docs/quantization.md` gives.

use std::ops::Range;

use einstream_tensor::{Error, Result, little_endian};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::descriptor::{Descriptor, ScaleType, Spans};
use crate::levels::Codebook;
use crate::{Format, Per, rotated};

/// What the bytes begin with. The length of the JSON follows, in 8 bytes.
pub const MAGIC: &[u8; 8] = b"\x89ESQUANT";

/// What brings the JSON of version 1 to version 2, and so on. A change of layout adds one here.
const MIGRATIONS: &[fn(&mut Value)] = &[|json| {
    json["trimmed"] = false.into();
    json["kept"] = Value::Array(Vec::new());
}];

const MAX_JSON_BYTES: u64 = 1 << 20;
const ALIGNMENT: usize = 64;

#[derive(Serialize, Deserialize)]
struct Header {
    version: usize,
    format: String,
    shape: Vec<usize>,
    dtype: String,
    per: String,
    asymmetric: bool,
    order: Vec<usize>,
    scale_type: ScaleType,
    /// The factor is two to this power.
    exponent: i32,
    rate: usize,
    trimmed: bool,
    kept: Vec<usize>,
    error: Option<f64>,
    /// What follows is for other readers: einstream works it out, and checks it.
    #[serde(flatten)]
    derived: Derived,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Derived {
    rows: usize,
    columns: usize,
    block: usize,
    bits: usize,
    signed: bool,
    /// Each is a start after the JSON, and a length.
    widths: [usize; 2],
    scales: [usize; 2],
    zero_points: [usize; 2],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kept_values: Option<[usize; 2]>,
    codes: [usize; 2],
}

/// Where the parts lie among the bytes. The codes come last.
pub type Sections = Spans;

impl Derived {
    fn of(descriptor: &Descriptor) -> Self {
        let spans = descriptor.spans(0..descriptor.count());
        let mut end = 0usize;
        let lens = [
            descriptor.widths.len(),
            spans.scales.len(),
            spans.zero_points.len(),
            spans.kept.len(),
            spans.codes.len(),
        ];
        let [widths, scales, zero_points, kept_values, codes] = lens.map(|len| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + len;
            [start, len]
        });
        let &Descriptor { rows, columns, block, format, .. } = descriptor;
        Self {
            rows,
            columns,
            block,
            bits: format.bits(),
            signed: format.is_signed_integer(),
            widths,
            scales,
            zero_points,
            kept_values: (!descriptor.kept.is_empty()).then_some(kept_values),
            codes,
        }
    }

    fn sections(&self, base: usize) -> Sections {
        let range = |[start, len]: [usize; 2]| base + start..base + start + len;
        Sections {
            scales: range(self.scales),
            zero_points: range(self.zero_points),
            kept: range(self.kept_values.unwrap_or([self.codes[0], 0])),
            codes: range(self.codes),
        }
    }
}

/// All the bytes before the scales, and where the rest go. Their number does not depend on the error.
pub fn write_header(descriptor: &Descriptor) -> (Vec<u8>, Sections) {
    let &Descriptor { format, scale_type, rate, .. } = descriptor;
    let header = Header {
        version: MIGRATIONS.len() + 1,
        format: format.name().into(),
        shape: descriptor.shape.clone(),
        dtype: descriptor.dtype.name().into(),
        per: descriptor.per.to_string(),
        asymmetric: descriptor.is_asymmetric,
        order: descriptor.order.clone(),
        scale_type,
        exponent: (descriptor.factor.to_bits() >> 52) as i32 - 1023,
        rate,
        trimmed: descriptor.is_trimmed,
        kept: descriptor.kept.to_vec(),
        error: None,
        derived: Derived::of(descriptor),
    };
    let mut json = serde_json::to_value(&header).unwrap_or_default();
    // A tensor that version 1 can hold is written in it, so that every release reads it.
    if let Some(keys) = json.as_object_mut().filter(|_| !header.trimmed && header.kept.is_empty()) {
        keys.retain(|key, _| key != "trimmed" && key != "kept");
        json["version"] = 1.into();
    }
    json["levels"] = match format {
        Format::Rotated => rotated::CURVES.as_flattened().into(),
        _ if format.is_integer() => Value::Null,
        _ => Codebook::of(format).values[..1 << format.bits()].into(),
    };
    let len = (16 + json.to_string().len() + 32).next_multiple_of(ALIGNMENT) - 16;
    json["error"] = descriptor.error.into();
    let text = format!("{:len$}", json.to_string());
    let bytes =
        [MAGIC, &(len as u64).to_le_bytes(), text.as_bytes(), &descriptor.widths()].concat();
    (bytes, header.derived.sections(16 + len))
}

/// The JSON as the present version has it.
fn migrated(mut json: Value, migrations: &[fn(&mut Value)]) -> Result<Value> {
    let version = json["version"].as_u64().unwrap_or(0) as usize;
    let known = migrations.len() + 1;
    if version > known {
        return Err(Error::input(format!(
            "it is quantized in layout version {version}, but this einstream reads up to {known}; upgrade einstream"
        )));
    }
    let pending = version.checked_sub(1).ok_or_else(|| damaged("it has no version"))?;
    migrations[pending..].iter().for_each(|migrate| migrate(&mut json));
    Ok(json)
}

fn damaged(why: impl std::fmt::Display) -> Error {
    Error::input(format!("its quantization header is damaged: {why}"))
}

/// Reads the header of `len` bytes that begin with [`MAGIC`], of which `read` gives any.
pub fn read_header(
    len: usize,
    read: &dyn Fn(Range<usize>) -> Result<Vec<u8>>,
) -> Result<(Descriptor, Sections)> {
    let read = |range: Range<usize>| {
        if range.end <= len { read(range) } else { Err(damaged("the array is too short")) }
    };
    let base = 16
        + Some(little_endian(&read(8..16)?))
            .filter(|&len| len <= MAX_JSON_BYTES)
            .ok_or_else(|| damaged("it is too long"))? as usize;
    let json = migrated(serde_json::from_slice(&read(16..base)?).map_err(damaged)?, MIGRATIONS)?;
    let header: Header = serde_json::from_value(json).map_err(damaged)?;
    let describe = || {
        Descriptor::new(
            header.format.parse()?,
            &header.shape,
            header.dtype.parse()?,
            header.per.parse()?,
        )
    };
    let plain = describe().map_err(damaged)?;
    let format = plain.format;
    let rank = plain.shape.len();
    let order = header.order;
    let is_sound = order.len() == rank
        && (0..rank).all(|axis| order.contains(&axis))
        && match plain.per {
            Per::Tensor => true,
            Per::Axis(axis) => order[0] == axis as usize,
            Per::Block { axis, .. } => order[rank - 1] == axis as usize,
        }
        && (-1022..=1022).contains(&header.exponent)
        && (format != Format::Rotated || rotated::RATES.contains(&header.rate))
        && (format.is_integer() || !header.asymmetric)
        && (format == Format::Rotated || !header.trimmed)
        && header.kept.is_sorted_by(|a, b| a < b)
        // Every group has a byte, and every element a bit, so nothing below can overflow.
        && plain.groups() <= len
        && plain.count() / 8 <= len;
    if !is_sound {
        return Err(damaged("its fields disagree"));
    }
    let Header { asymmetric: is_asymmetric, scale_type, rate, error, .. } = header;
    let mut descriptor = Descriptor {
        is_asymmetric,
        order,
        scale_type,
        rate,
        is_trimmed: header.trimmed,
        error,
        factor: 2f64.powi(header.exponent),
        ..plain
    };
    descriptor.set_kept(&header.kept).map_err(damaged)?;
    if format == Format::Mixed {
        descriptor.set_widths(&read(base..base + descriptor.rows)?).map_err(damaged)?;
    }
    let derived = Derived::of(&descriptor);
    if derived != header.derived || derived.sections(base).codes.end != len {
        return Err(damaged("its lengths are not those of its shape"));
    }
    Ok((descriptor, derived.sections(base)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exponent_out_of_range_is_refused() {
        let descriptor =
            Descriptor::new(Format::Int8, &[1], einstream_tensor::DType::F32, Per::Tensor);
        let (bytes, sections) = write_header(&descriptor.unwrap());
        let with_exponent = |exponent: i32| {
            let mut json: Value = serde_json::from_slice(&bytes[16..]).unwrap();
            json["exponent"] = exponent.into();
            let text = format!("{:1$}", json.to_string(), bytes.len() - 16);
            let bytes = [&bytes[..16], text.as_bytes()].concat();
            read_header(sections.codes.end, &|range| Ok(bytes[range].to_vec())).is_ok()
        };
        assert_eq!([-1022, 1023, i32::MIN].map(with_exponent), [true, false, false]);
    }

    #[test]
    fn older_versions_pass_through_each_later_migration() {
        let migrations: [fn(&mut Value); 2] =
            [|json| json["a"] = 1.into(), |json| json["b"] = 2.into()];
        let keys = |version: usize| {
            migrated(serde_json::json!({ "version": version }), &migrations)
                .map(|json| json.as_object().unwrap().len())
        };
        assert_eq!([1, 2, 3].map(|version| keys(version).unwrap()), [3, 2, 1]);
        assert!(keys(4).unwrap_err().to_string().contains("upgrade"));
        assert!(keys(0).is_err());
    }
}
