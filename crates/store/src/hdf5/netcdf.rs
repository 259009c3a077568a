//! netCDF's packed and masked variables, decoded as xarray does. Specification: the CF conventions,
//! sections 2.5.1 and 8.1.

use einstream_tensor::{
    ArrayInfo, DType, Element, Layout, Region, Result, SIEVE_BYTES, Scalar, View, ViewMut,
};
use rust_hdf5::H5Dataset;

use super::datatype;
use crate::Source;

/// Attributes that only the netCDF library, or one that imitates it, writes.
const MARKS: [&str; 4] =
    ["DIMENSION_LIST", "_Netcdf4Dimid", "_Netcdf4Coordinates", "REFERENCE_LIST"];

struct Unpacked {
    stored: Box<dyn Source>,
    /// The stored type, or its unsigned twin.
    read_as: DType,
    missing: Vec<f64>,
    scale: f64,
    offset: f64,
    info: ArrayInfo,
    /// The stored elements that are converted at a time.
    piece_len: usize,
}

/// `stored` with its attributes applied, and whether it has any that apply.
pub fn decode(dataset: &H5Dataset, stored: Box<dyn Source>) -> (Box<dyn Source>, bool) {
    let (own, names) = (stored.info(), dataset.attr_names().unwrap_or_default());
    let is_unsigned = dataset
        .attr("_Unsigned")
        .and_then(|flag| flag.read_string())
        .is_ok_and(|flag| flag == "true");
    let unsigned =
        DType::from_numpy('u', own.dtype.size()).filter(|_| is_unsigned && own.dtype.is_exact());
    let read_as = unsigned.unwrap_or(own.dtype);
    let numbers = |name: &str| {
        let attribute = dataset.attr(name).ok()?;
        let (dtype, is_big_endian) = datatype::decode(&attribute.datatype().ok()?).ok()?;
        let mut bytes = attribute.read_raw().ok()?;
        let values = bytes.chunks_exact_mut(dtype.size()).map(|element| {
            if is_big_endian {
                element.reverse();
            }
            f64::from_scalar(Scalar::read(
                if dtype == own.dtype { read_as } else { dtype },
                element,
            ))
        });
        Some((dtype, values.collect::<Vec<_>>())).filter(|found| !found.1.is_empty())
    };
    let (scale, offset) = (numbers("scale_factor"), numbers("add_offset"));
    let missing =
        ["_FillValue", "missing_value"].into_iter().filter_map(numbers).flat_map(|found| found.1);
    let missing: Vec<f64> = missing.filter(|value| !value.is_nan()).collect();
    let is_packed = scale.is_some() || offset.is_some();
    let is_netcdf = names.iter().any(|name| MARKS.contains(&name.as_str()));
    if !is_netcdf
        || own.dtype.is_complex()
        || !(is_packed || !missing.is_empty() || read_as != own.dtype)
    {
        return (stored, false);
    }
    let dtype = match (scale.as_ref().map(|s| s.0), offset.as_ref().map(|o| o.0)) {
        (Some(DType::F32), Some(DType::F32))
            if !(own.dtype.is_exact() && own.dtype.size() >= 4) =>
        {
            DType::F32
        }
        (Some(DType::F32), None) => DType::F32,
        _ if is_packed => DType::F64,
        _ if missing.is_empty() => read_as,
        _ => DType::promote([own.dtype, DType::F32]),
    };
    let piece_len = own
        .chunks
        .as_ref()
        .map_or(SIEVE_BYTES / own.dtype.size(), |chunks| chunks.iter().product());
    let workspace_bytes = own.workspace_bytes + piece_len * (own.dtype.size() + dtype.size());
    let info =
        ArrayInfo { dtype, layout: None, workspace_bytes, absent_millionths: 0, ..own.clone() };
    let (scale, offset) =
        (scale.map_or(1.0, |found| found.1[0]), offset.map_or(0.0, |found| found.1[0]));
    (Box::new(Unpacked { stored, read_as, missing, scale, offset, info, piece_len }), true)
}

impl Unpacked {
    fn convert(&self, stored: &[u8], decoded: &mut [u8]) {
        let dtype = self.info.dtype;
        for (from, to) in
            stored.chunks_exact(self.read_as.size()).zip(decoded.chunks_exact_mut(dtype.size()))
        {
            let number = Scalar::read(self.read_as, from);
            let value = f64::from_scalar(number);
            let number = match dtype {
                _ if dtype.is_exact() => number,
                _ if self.missing.contains(&value) => Scalar::Real(f64::NAN),
                DType::F32 => {
                    Scalar::Real((value as f32 * self.scale as f32 + self.offset as f32).into())
                }
                _ => Scalar::Real(value * self.scale + self.offset),
            };
            number.write(dtype, to);
        }
    }
}

impl Source for Unpacked {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn paths<'a>(&'a self, paths: &mut Vec<&'a std::path::Path>) {
        self.stored.paths(paths);
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        let (stored_type, mut total) = (self.stored.info().dtype, 0);
        let (stored, rest) = workspace.split_at_mut(self.piece_len * stored_type.size());
        let (decoded, workspace) = rest.split_at_mut(self.piece_len * self.info.dtype.size());
        for piece in region.pieces_or_slabs(self.info.chunks.as_deref(), self.piece_len) {
            let stored = &mut stored[..piece.len() * stored_type.size()];
            total += self.stored.read(
                &piece,
                ViewMut { bytes: stored, layout: Layout::row_major(stored_type, &piece.shape) },
                workspace,
            )?;
            self.convert(stored, decoded);
            into.slice(&piece.relative_to(region)).copy_from(&View {
                bytes: decoded,
                layout: Layout::row_major(self.info.dtype, &piece.shape),
            });
        }
        Ok(total)
    }
}
