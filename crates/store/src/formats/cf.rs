//! Packed and masked variables of netCDF and Zarr, decoded as xarray does it. Specification: the CF
//! conventions, sections 2.5.1 and 8.1.
//!
//! A stored number is missing, and reads as NaN, if it equals `_FillValue` or a `missing_value`. Any
//! other is multiplied by `scale_factor`, and gets `add_offset` added. Times stay numbers.

use einstream_tensor::{
    ArrayInfo, DType, Element, Layout, Message, OptionName, Region, Result, Scalar, ViewMut,
    is_all_zero, message, with_element,
};

use super::boxes::piece_len;
use crate::Source;

/// What `info` says of an array that is decoded.
pub const NOTE: &str = "netCDF's scale, offset and missing values are applied";

/// An attribute's value.
pub enum Attribute {
    Text(String),
    Numbers(DType, Vec<Scalar>),
}

/// Finds an array's attribute by name.
pub type Attributes<'a> = &'a dyn Fn(&str) -> Option<Attribute>;

/// How stored numbers become the values that they stand for.
pub struct Decoding {
    /// The stored type, or its twin of the other signedness.
    read_as: DType,
    /// The type of the values.
    dtype: DType,
    /// Each as its real and its imaginary part.
    missing: Vec<[f64; 2]>,
    scale: f64,
    offset: f64,
}

fn parts(number: Scalar) -> [f64; 2] {
    match number {
        Scalar::Complex(re, im) => [re, im],
        real => [f64::from_scalar(real), 0.0],
    }
}

fn numbers(attributes: Attributes<'_>, name: &str) -> Vec<Scalar> {
    match attributes(name) {
        Some(Attribute::Numbers(_, values)) => values,
        _ => Vec::new(),
    }
}

fn says(attributes: Attributes<'_>, name: &str, wanted: &str) -> bool {
    matches!(attributes(name), Some(Attribute::Text(text)) if text == wanted)
}

/// The type and the value of `scale_factor` or `add_offset`.
fn coefficient(attributes: Attributes<'_>, name: &str) -> Option<(DType, f64)> {
    match attributes(name)? {
        Attribute::Numbers(dtype, values) => Some((dtype, f64::from_scalar(*values.first()?))),
        Attribute::Text(text) => Some((DType::F64, text.trim().parse().ok()?)),
    }
}

impl Decoding {
    /// What `attributes` say of an array of `stored`; `None` if its numbers are its values.
    pub fn of(stored: DType, attributes: Attributes<'_>) -> Option<Self> {
        if stored == DType::Bool {
            return None;
        }
        let twin = match stored.numpy_kind() {
            Some('i') if says(attributes, "_Unsigned", "true") => {
                DType::from_numpy('u', stored.size())
            }
            Some('u') if says(attributes, "_Unsigned", "false") => {
                DType::from_numpy('i', stored.size())
            }
            _ => None,
        };
        let read_as = twin.unwrap_or(stored);
        // A fill value has the bits of a stored number, so it changes its sign with them.
        let as_read = |fill: Scalar| {
            let mut element = [0; 8];
            twin.map_or(fill, |twin| {
                fill.write(twin, &mut element);
                Scalar::read(twin, &element)
            })
        };
        let is_number = |number: &Scalar| !parts(*number).iter().any(|part| part.is_nan());
        let fills = numbers(attributes, "_FillValue").into_iter().filter(is_number).map(as_read);
        let others = numbers(attributes, "missing_value").into_iter().filter(is_number);
        let missing: Vec<[f64; 2]> = fills.chain(others).map(parts).collect();
        let scale = coefficient(attributes, "scale_factor");
        let offset = coefficient(attributes, "add_offset");

        let is_wide_integer = stored.is_exact() && stored.size() >= 4;
        let dtype = match (scale, offset) {
            (None, None) if !missing.is_empty() => DType::promote([stored, DType::F32]),
            // xarray stores booleans as bytes.
            (None, None) if stored == DType::I8 && says(attributes, "dtype", "bool") => DType::Bool,
            (None, None) => twin?,
            _ if stored.is_complex() => DType::C128,
            (Some((DType::F32, _)), Some((DType::F32, _))) if !is_wide_integer => DType::F32,
            (Some((DType::F32, _)), None) => DType::F32,
            _ => DType::F64,
        };
        Some(Self {
            read_as,
            dtype,
            missing,
            scale: scale.map_or(1.0, |(_, value)| value),
            offset: offset.map_or(0.0, |(_, value)| value),
        })
    }

    /// Whether adding to the stored numbers would not add to the values.
    pub fn changes_values(&self) -> bool {
        self.dtype != DType::Bool
    }

    /// `stored` as the values that it stands for.
    pub fn apply(self, stored: Box<dyn Source>) -> Box<dyn Source> {
        let stored_info = stored.info();
        let piece_len = piece_len(stored_info.chunks.as_deref(), stored_info.dtype);
        let mut zero = vec![0; self.dtype.size()];
        self.convert(&vec![0; self.read_as.size()], &mut zero);
        let info = ArrayInfo {
            dtype: self.dtype,
            layout: None,
            workspace_bytes: stored_info.workspace_bytes + piece_len * self.read_as.size(),
            absent_millionths: if is_all_zero(&zero) { stored_info.absent_millionths } else { 0 },
            ..stored_info.clone()
        };
        Box::new(Decoded { stored, decoding: self, info, piece_len })
    }

    /// Decodes a run of stored numbers into a run of values.
    fn convert(&self, stored: &[u8], values: &mut [u8]) {
        with_element!(self.read_as, Code => match self.dtype {
            DType::F32 => {
                let scale = self.scale as f32;
                let offset = self.offset as f32;
                self.each::<Code, f32>(stored, values, f32::NAN, |x| x * scale + offset);
            }
            DType::F64 => {
                self.each::<Code, f64>(stored, values, f64::NAN, |x| x * self.scale + self.offset);
            }
            _ => self.each_of_any_type(stored, values),
        })
    }

    fn each<Code: Element, Value: Element>(
        &self,
        stored: &[u8],
        values: &mut [u8],
        nan: Value,
        unpack: impl Fn(Value) -> Value,
    ) {
        let values = values.chunks_exact_mut(size_of::<Value>());
        for (code, to) in stored.chunks_exact(size_of::<Code>()).zip(values) {
            let code = bytemuck::pod_read_unaligned::<Code>(code).to_scalar();
            let is_missing = self.missing.contains(&parts(code));
            let value = if is_missing { nan } else { unpack(Value::from_scalar(code)) };
            to.copy_from_slice(bytemuck::bytes_of(&value));
        }
    }

    fn each_of_any_type(&self, stored: &[u8], values: &mut [u8]) {
        let values = values.chunks_exact_mut(self.dtype.size());
        for (code, to) in stored.chunks_exact(self.read_as.size()).zip(values) {
            let code = Scalar::read(self.read_as, code);
            let [re, im] = parts(code);
            let value = if self.dtype.is_exact() {
                code
            } else if self.missing.contains(&[re, im]) {
                Scalar::Complex(f64::NAN, f64::NAN)
            } else {
                Scalar::Complex(re * self.scale + self.offset, im * self.scale)
            };
            value.write(self.dtype, to);
        }
    }
}

/// The attributes, among `attributes`, that would misdescribe plain values of `dtype` that take the
/// place of an array of `stored`.
pub fn outdated(stored: DType, dtype: DType, attributes: Attributes<'_>) -> Vec<&'static str> {
    let mut names = vec!["scale_factor", "add_offset", "_Unsigned", "_Encoding", "dtype"];
    // These are in packed units, and netCDF4 masks what lies outside them.
    if ["scale_factor", "add_offset", "_Unsigned"].iter().any(|name| attributes(name).is_some()) {
        names.extend(["valid_min", "valid_max", "valid_range"]);
    }
    // A value that happened to equal a mark for "missing" would be lost. NaN marks only itself.
    for name in ["_FillValue", "missing_value"] {
        let marks_only_nan = numbers(attributes, name).iter().all(|mark| parts(*mark)[0].is_nan());
        if stored != dtype || !marks_only_nan {
            names.push(name);
        }
    }
    names
}

/// The error's text for `beta` on an array that is decoded.
pub fn cannot_add() -> Message {
    message!(
        "it is packed or masked, so its stored numbers are not its values; write the sum with ",
        OptionName::Overwrite,
        " instead"
    )
}

/// netCDF's fill value for a variable that has no `_FillValue`.
pub fn default_fill(dtype: DType) -> Scalar {
    match dtype {
        DType::I8 => Scalar::Int(-127),
        DType::I16 => Scalar::Int(-32767),
        DType::I32 => Scalar::Int(-2_147_483_647),
        DType::I64 => Scalar::Int(i64::MIN + 2),
        DType::U8 => Scalar::Int(255),
        DType::U16 => Scalar::Int(65535),
        DType::U32 => Scalar::Int(u32::MAX.into()),
        DType::U64 => Scalar::Unsigned(u64::MAX - 1),
        DType::F32 | DType::F64 => Scalar::Real(9.969_209_968_386_869e36),
        _ => Scalar::Int(0),
    }
}

struct Decoded {
    stored: Box<dyn Source>,
    decoding: Decoding,
    info: ArrayInfo,
    /// The stored elements that are converted at a time.
    piece_len: usize,
}

impl Decoded {
    /// Whether the stored numbers of a box are read at once, so that their requests are in flight together.
    fn reads_whole_boxes(&self) -> bool {
        self.info.link.is_some() && self.stored.info().dtype.size() <= self.info.dtype.size()
    }

    /// Reads the stored numbers of `region` into the end of `values`, which is dense, and converts them from its
    /// start on. A value is at least as long as its number, so none is overwritten before its turn.
    fn read_in_place(
        &self,
        region: &Region,
        values: &mut [u8],
        workspace: &mut [u8],
    ) -> Result<u64> {
        let stored_type = self.stored.info().dtype;
        let code_size = stored_type.size();
        let value_size = self.info.dtype.size();
        let (codes, workspace) = workspace.split_at_mut(self.piece_len * code_size);
        let codes_start = region.len() * (value_size - code_size);
        let layout = Layout::dense(stored_type, &region.shape, &self.info.order);
        let total = self.stored.read(
            region,
            ViewMut { bytes: &mut values[codes_start..], layout },
            workspace,
        )?;
        for first in (0..region.len()).step_by(self.piece_len) {
            let len = self.piece_len.min(region.len() - first);
            let codes = &mut codes[..len * code_size];
            codes.copy_from_slice(&values[codes_start + first * code_size..][..len * code_size]);
            self.decoding.convert(codes, &mut values[first * value_size..][..len * value_size]);
        }
        Ok(total)
    }
}

impl Source for Decoded {
    fn expect(&self, region: &Region) -> bool {
        self.reads_whole_boxes() && self.stored.expect(region)
    }

    fn rest(&self) {
        self.stored.rest();
    }

    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn is_zero(&self, region: &Region) -> bool {
        self.info.is_sparse() && self.stored.is_zero(region)
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        let is_dense = || {
            let dense = Layout::dense(self.info.dtype, &region.shape, &self.info.order);
            (0..region.shape.len()).all(|axis| {
                region.shape[axis] == 1 || into.layout.strides[axis] == dense.strides[axis]
            })
        };
        if self.reads_whole_boxes() && !region.is_empty() && is_dense() {
            let values =
                &mut into.bytes[into.layout.offset..][..region.len() * self.info.dtype.size()];
            return self.read_in_place(region, values, workspace);
        }
        let stored_type = self.stored.info().dtype;
        let code_size = stored_type.size();
        let value_size = self.info.dtype.size();
        let (codes, workspace) = workspace.split_at_mut(self.piece_len * code_size);
        let mut total = 0;
        for piece in region.pieces_or_slabs(self.info.chunks.as_deref(), self.piece_len) {
            let layout = Layout::dense(stored_type, &piece.shape, &self.info.order);
            total += self.stored.read(&piece, ViewMut { bytes: codes, layout }, workspace)?;
            // The piece as if it held values, so that its runs pair up with those of `into`.
            let values = Layout::dense(self.info.dtype, &piece.shape, &self.info.order);
            let into = into.slice(&piece.relative_to(region));
            values.for_each_run(&into.layout, |from, to, len| {
                let codes = &codes[from / value_size * code_size..][..len / value_size * code_size];
                self.decoding.convert(codes, &mut into.bytes[to..to + len]);
            });
        }
        Ok(total)
    }
}
