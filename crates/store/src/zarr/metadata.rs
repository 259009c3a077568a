//! An array's metadata, of either version.

use std::path::Path;

use einstream_tensor::{DType, Dims, Error, Layout, Order, Result, Scalar, checked_bytes};
use serde_json::Value;

use crate::codec::Codec;
use crate::json::{self, numbers};

/// How chunks are gathered into files.
pub struct Sharding {
    /// The chunks in a shard along each axis.
    pub grid: Dims<usize>,
    pub is_index_first: bool,
    pub index_has_checksum: bool,
}

pub struct Metadata {
    pub shape: Dims<usize>,
    /// One chunk, as it lies when decoded.
    pub chunk: Layout,
    pub is_big_endian: bool,
    pub codec: Option<Codec>,
    /// Whether a CRC-32C follows each stored chunk.
    pub has_checksum: bool,
    pub shards: Option<Sharding>,
    /// What stands in chunks that are not stored, in this machine's byte order.
    pub fill: Vec<u8>,
    /// Whether a file's name starts with `c`.
    pub has_prefix: bool,
    pub separator: char,
}

fn unsupported<T>(what: &str, value: &Value) -> Result<T> {
    let name = value.get("name").or(value.get("id")).unwrap_or(value);
    Err(Error::input(format!("its {what} {name} is not supported")))
}

/// A number as Zarr writes it: plain, by name, or as its bits in hexadecimal.
fn real(value: &Value, dtype: DType) -> Option<Scalar> {
    match value {
        Value::Null => Some(Scalar::Int(0)),
        Value::Bool(flag) => Some(Scalar::Int((*flag).into())),
        Value::String(text) => match text.strip_prefix("0x") {
            Some(digits) => {
                Some(Scalar::read(dtype, &u64::from_str_radix(digits, 16).ok()?.to_le_bytes()))
            }
            None => text.parse().ok().map(Scalar::Real),
        },
        _ => value
            .as_i64()
            .map(Scalar::Int)
            .or(value.as_u64().map(Scalar::Unsigned))
            .or(value.as_f64().map(Scalar::Real)),
    }
}

fn fill(value: &Value, dtype: DType) -> Result<Vec<u8>> {
    let mut element = vec![0; dtype.size()];
    let parts = value
        .as_array()
        .filter(|_| dtype.is_complex())
        .map_or(std::slice::from_ref(value), |parts| &parts[..]);
    for (part, bytes) in parts.iter().zip(element.chunks_mut(dtype.real().size())) {
        let Some(number) = real(part, dtype.real()) else {
            return unsupported("fill value", value);
        };
        number.write(dtype.real(), bytes);
    }
    Ok(element)
}

fn separator(value: &Value, default: char) -> Result<char> {
    match value.as_str() {
        None => Ok(default),
        Some(".") => Ok('.'),
        Some("/") => Ok('/'),
        Some(_) => unsupported("separator", value),
    }
}

impl Metadata {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("zarr.json");
        if path.is_file() {
            Self::version_3(&json::read(&path)?)
        } else {
            Self::version_2(&json::read(&folder.join(".zarray"))?)
        }
    }

    /// Plain little-endian chunks of `chunks`, in files named as version 2 names them.
    fn plain(array: &Value, dtype: DType, chunks: &[usize], order: Order) -> Result<Self> {
        let shape = numbers(array, "shape")?;
        checked_bytes(dtype, &shape)?;
        if chunks.len() != shape.len()
            || !(1..=u32::MAX as usize).contains(&checked_bytes(dtype, chunks)?)
        {
            return Err(Error::input(format!(
                "its chunks {chunks:?} must suit its shape, and be under 4 GiB"
            )));
        }
        let (chunk, fill) = (
            Layout::dense(dtype, chunks, &order.axes(shape.len())),
            fill(&array["fill_value"], dtype)?,
        );
        Ok(Self {
            shape,
            chunk,
            is_big_endian: false,
            codec: None,
            has_checksum: false,
            shards: None,
            fill,
            has_prefix: false,
            separator: '.',
        })
    }

    fn version_2(array: &Value) -> Result<Self> {
        let descr = array["dtype"].as_str().unwrap_or_default();
        let Some(dtype) = crate::npy::parse_type(descr) else {
            return unsupported("element type", &array["dtype"]);
        };
        if let Some(filter) = array["filters"].get(0) {
            return unsupported("filter", filter);
        }
        let (compressor, order) = (
            &array["compressor"],
            if array["order"] == "F" { Order::ColumnMajor } else { Order::RowMajor },
        );
        let codec = compressor["id"].as_str().and_then(Codec::named);
        if codec.is_none() && !compressor.is_null() {
            return unsupported("compressor", compressor);
        }
        Ok(Self {
            is_big_endian: descr.starts_with('>'),
            codec,
            separator: separator(&array["dimension_separator"], '.')?,
            ..Self::plain(array, dtype, &numbers(array, "chunks")?, order)?
        })
    }

    pub fn version_3(array: &Value) -> Result<Self> {
        if array["zarr_format"] != 3 {
            return unsupported("Zarr version", &array["zarr_format"]);
        }
        let Some(dtype) = DType::all().find(|dtype| array["data_type"] == dtype.name()) else {
            return unsupported("element type", &array["data_type"]);
        };
        if let Some(transformer) = array["storage_transformers"].get(0) {
            return unsupported("storage transformer", transformer);
        }
        let (grid, keys) = (&array["chunk_grid"], &array["chunk_key_encoding"]);
        if grid["name"] != "regular" {
            return unsupported("chunk grid", grid);
        }
        let (mut chunks, mut codecs, mut shards) =
            (numbers(&grid["configuration"], "chunk_shape")?, &array["codecs"], None);
        if let Some([sharding]) = codecs
            .as_array()
            .map(|list| &list[..])
            .filter(|_| codecs[0]["name"] == "sharding_indexed")
        {
            let settings = &sharding["configuration"];
            let outer = std::mem::replace(&mut chunks, numbers(settings, "chunk_shape")?);
            (shards, codecs) =
                (Some(Sharding::new(settings, &outer, &chunks)?), &settings["codecs"]);
        }
        let mut metadata = Self { shards, ..Self::plain(array, dtype, &chunks, Order::RowMajor)? };
        metadata.has_prefix = match keys["name"].as_str().or(keys.as_str()) {
            Some("default") => true,
            Some("v2") => false,
            _ => return unsupported("chunk key encoding", keys),
        };
        metadata.separator = separator(
            &keys["configuration"]["separator"],
            if metadata.has_prefix { '/' } else { '.' },
        )?;

        let mut order = Order::RowMajor.axes(chunks.len());
        for codec in codecs.as_array().into_iter().flatten() {
            let (name, settings) = (
                codec["name"].as_str().or(codec.as_str()).unwrap_or_default(),
                &codec["configuration"],
            );
            match (name, Codec::named(name)) {
                ("transpose", _) => {
                    let axes = numbers(settings, "order")?;
                    if axes.len() != order.len() || !order.iter().all(|axis| axes.contains(axis)) {
                        return unsupported("transpose", settings);
                    }
                    order = axes.iter().map(|&axis| order[axis]).collect();
                }
                ("bytes", _) => metadata.is_big_endian = settings["endian"] == "big",
                ("crc32c", _) if !metadata.has_checksum => metadata.has_checksum = true,
                (_, Some(found)) if metadata.codec.is_none() && !metadata.has_checksum => {
                    metadata.codec = Some(found)
                }
                _ => return unsupported("codec, in that place,", codec),
            }
        }
        metadata.chunk = Layout::dense(dtype, &chunks, &order);
        Ok(metadata)
    }

    pub fn chunk_bytes(&self) -> usize {
        self.chunk.shape.iter().product::<usize>() * self.chunk.dtype.size()
    }

    /// The name of the file at `position` in the grid of files.
    pub fn key(&self, position: &[usize]) -> String {
        let prefix = (self.has_prefix || position.is_empty())
            .then(|| if self.has_prefix { "c" } else { "0" }.into());
        let parts: Vec<String> =
            prefix.into_iter().chain(position.iter().map(usize::to_string)).collect();
        parts.join(&self.separator.to_string())
    }
}

impl Sharding {
    /// Far more than writers put in one shard.
    const MAX_CHUNKS: usize = 1 << 24;

    fn new(settings: &Value, shard: &[usize], chunks: &[usize]) -> Result<Self> {
        let count = |(&outer, &inner): (&usize, &usize)| {
            (outer > 0 && inner > 0 && outer.is_multiple_of(inner)).then(|| outer / inner)
        };
        let grid: Option<Dims<usize>> = shard.iter().zip(chunks).map(count).collect();
        let is_small = |grid: &Dims<usize>| {
            grid.iter().fold(1, |all: usize, &n| all.saturating_mul(n)) <= Self::MAX_CHUNKS
        };
        let Some(grid) = grid.filter(|grid| shard.len() == chunks.len() && is_small(grid)) else {
            return Err(Error::input(format!(
                "its shards {shard:?} are not made of up to {} whole chunks {chunks:?}",
                Self::MAX_CHUNKS
            )));
        };
        let mut index_has_checksum = false;
        for codec in settings["index_codecs"].as_array().into_iter().flatten() {
            match codec["name"].as_str().or(codec.as_str()) {
                Some("bytes") if codec["configuration"]["endian"] != "big" => {}
                Some("crc32c") if !index_has_checksum => index_has_checksum = true,
                _ => return unsupported("shard index codec", codec),
            }
        }
        Ok(Self { grid, is_index_first: settings["index_location"] == "start", index_has_checksum })
    }

    /// Bytes in a shard's index: an offset and a length for each chunk.
    pub fn index_bytes(&self) -> usize {
        16 * self.grid.iter().product::<usize>() + 4 * usize::from(self.index_has_checksum)
    }
}
