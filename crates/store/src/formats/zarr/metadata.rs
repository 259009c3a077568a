//! An array's metadata, of either version.

use einstream_tensor::{
    DType, Dims, Error, ErrorKind, Layout, Order, Result, Scalar, checked_bytes,
};
use serde_json::Value;

use super::codecs::Pipeline;
use super::listing::position_in;
use super::store::{Store, child_key};
use crate::formats::json::numbers;

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    Two,
    Three,
}

impl Version {
    /// The files of an array's metadata, the one that makes it an array first.
    pub fn array_files(self) -> &'static [&'static str] {
        match self {
            Self::Two => &[".zarray", ".zattrs"],
            Self::Three => &["zarr.json"],
        }
    }
}

/// An array's JSON, as it is stored.
pub struct Node {
    pub version: Version,
    pub array: Value,
    pub attributes: Value,
    /// The length of the text that they were read from.
    pub text_bytes: usize,
}

impl Node {
    pub fn read(store: &Store, key: &str) -> Result<Self> {
        if store.has_file(&child_key(key, "zarr.json")) {
            let (mut array, text_bytes) = store.json(&child_key(key, "zarr.json"))?;
            let attributes = array.get_mut("attributes").map(Value::take).unwrap_or_default();
            return Ok(Self { version: Version::Three, array, attributes, text_bytes });
        }
        let (array, array_bytes) = store.json(&child_key(key, ".zarray"))?;
        let attributes = child_key(key, ".zattrs");
        // They may hold a scale, so only their absence will do in their place.
        let (attributes, attribute_bytes) = match store.json(&attributes) {
            Err(error) if error.kind() == ErrorKind::NotFound => (Value::Null, 0),
            found => found?,
        };
        Ok(Self {
            version: Version::Two,
            array,
            attributes,
            text_bytes: array_bytes + attribute_bytes,
        })
    }
}

/// How chunks are gathered into files.
#[derive(Clone)]
pub struct Sharding {
    /// The chunks in a shard along each axis.
    pub grid: Dims<usize>,
    pub is_index_first: bool,
    pub index_has_checksum: bool,
}

#[derive(Clone)]
pub struct Metadata {
    pub version: Version,
    pub shape: Dims<usize>,
    /// One chunk, as it lies when decoded.
    pub chunk: Layout,
    pub is_big_endian: bool,
    pub codecs: Pipeline,
    pub shards: Option<Sharding>,
    /// What stands in chunks that are not stored, in this machine's byte order.
    pub fill: Vec<u8>,
    /// Whether the metadata says so. If not, other readers may leave absent chunks undefined.
    pub states_fill: bool,
    /// Whether a file's name starts with `c`.
    pub has_prefix: bool,
    pub separator: char,
}

pub fn unsupported<T>(what: &str, value: &Value) -> Result<T> {
    let name = value.get("name").or(value.get("id")).unwrap_or(value);
    Err(Error::input(format!("its {what} {name} is not supported")))
}

/// A number as Zarr writes it: plain, by name, or as its bits in hexadecimal.
pub fn real(value: &Value, dtype: DType) -> Option<Scalar> {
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
    pub fn of(node: &Node) -> Result<Self> {
        match node.version {
            Version::Two => Self::version_2(&node.array),
            Version::Three => Self::version_3(&node.array),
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
        Ok(Self {
            version: Version::Two,
            chunk: Layout::dense(dtype, chunks, &order.axes(shape.len())),
            shape,
            is_big_endian: false,
            codecs: Pipeline::default(),
            shards: None,
            fill: fill(&array["fill_value"], dtype)?,
            states_fill: !array["fill_value"].is_null(),
            has_prefix: false,
            separator: '.',
        })
    }

    fn version_2(array: &Value) -> Result<Self> {
        let descr = array["dtype"].as_str().unwrap_or_default();
        let Some(dtype) = crate::formats::npy::parse_type(descr) else {
            return unsupported("element type", &array["dtype"]);
        };
        let order = if array["order"] == "F" { Order::ColumnMajor } else { Order::RowMajor };
        let mut codecs = Pipeline::default();
        let compressor = Some(&array["compressor"]).filter(|compressor| !compressor.is_null());
        for codec in array["filters"].as_array().into_iter().flatten().chain(compressor) {
            codecs.push(codec, dtype)?;
        }
        Ok(Self {
            is_big_endian: descr.starts_with('>'),
            codecs,
            separator: separator(&array["dimension_separator"], '.')?,
            ..Self::plain(array, dtype, &numbers(array, "chunks")?, order)?
        })
    }

    fn version_3(array: &Value) -> Result<Self> {
        if array["zarr_format"] != 3 {
            return unsupported("Zarr version", &array["zarr_format"]);
        }
        let Some(dtype) = DType::all().find(|dtype| array["data_type"] == dtype.name()) else {
            return unsupported("element type", &array["data_type"]);
        };
        if let Some(transformer) = array["storage_transformers"].get(0) {
            return unsupported("storage transformer", transformer);
        }
        let grid = &array["chunk_grid"];
        let keys = &array["chunk_key_encoding"];
        if grid["name"] != "regular" {
            return unsupported("chunk grid", grid);
        }
        let mut chunks = numbers(&grid["configuration"], "chunk_shape")?;
        let mut codecs = &array["codecs"];
        let mut shards = None;
        // With sharding, the grid is one of shards, and the chunks and their codecs are its settings.
        if let Some([only]) = codecs.as_array().map(Vec::as_slice)
            && only["name"] == "sharding_indexed"
        {
            let settings = &only["configuration"];
            let shard_shape = std::mem::replace(&mut chunks, numbers(settings, "chunk_shape")?);
            shards = Some(Sharding::new(settings, &shard_shape, &chunks)?);
            codecs = &settings["codecs"];
        }
        let plain = Self::plain(array, dtype, &chunks, Order::RowMajor)?;
        let mut metadata = Self { version: Version::Three, shards, ..plain };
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
            let settings = &codec["configuration"];
            match codec["name"].as_str().or(codec.as_str()) {
                Some("transpose") => {
                    let axes = numbers(settings, "order")?;
                    if axes.len() != order.len() || !order.iter().all(|axis| axes.contains(axis)) {
                        return unsupported("transpose", settings);
                    }
                    order = axes.iter().map(|&axis| order[axis]).collect();
                }
                Some("bytes") => metadata.is_big_endian = settings["endian"] == "big",
                _ => metadata.codecs.push(codec, dtype)?,
            }
        }
        // There delta works on elements, and which are neighbours depends on the writer's memory.
        if metadata.codecs.has_delta() && (metadata.is_big_endian || !order.is_sorted()) {
            return unsupported("codec, after a transpose or big-endian,", &"delta".into());
        }
        metadata.chunk = Layout::dense(dtype, &chunks, &order);
        Ok(metadata)
    }

    pub fn chunk_bytes(&self) -> usize {
        self.chunk.shape.iter().product::<usize>() * self.chunk.dtype.size()
    }

    /// Bytes in the index of a shard; none if there are no shards.
    pub fn shard_index_bytes(&self) -> usize {
        self.shards.as_ref().map_or(0, Sharding::index_bytes)
    }

    /// The part of the array that one file holds: a chunk or a shard.
    pub fn file_shape(&self) -> Dims<usize> {
        let per_file = |axis: usize| self.shards.as_ref().map_or(1, |shards| shards.grid[axis]);
        (0..self.shape.len()).map(|axis| self.chunk.shape[axis] * per_file(axis)).collect()
    }

    /// The most bytes that one file has, if it has no gaps.
    pub fn longest_file_bytes(&self) -> usize {
        let chunks = self.shards.as_ref().map_or(1, |shards| shards.grid.iter().product());
        self.codecs
            .longest_encoding(self.chunk_bytes())
            .saturating_mul(chunks)
            .saturating_add(self.shard_index_bytes())
    }

    /// Whether `key` is spelled as the names of its files are.
    pub fn names_file(&self, key: &str) -> bool {
        position_in(key).is_some_and(|mut position| {
            position.resize(self.shape.len(), 0);
            self.key(&position) == key
        })
    }

    /// The name of the file at `position` in the grid of files.
    pub fn key(&self, position: &[usize]) -> String {
        let mut parts: Vec<String> = Vec::new();
        if self.has_prefix {
            parts.push("c".into());
        } else if position.is_empty() {
            parts.push("0".into());
        }
        parts.extend(position.iter().map(usize::to_string));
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
    fn index_bytes(&self) -> usize {
        16 * self.grid.iter().product::<usize>() + 4 * usize::from(self.index_has_checksum)
    }
}
