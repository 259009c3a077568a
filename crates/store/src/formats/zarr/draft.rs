//! The metadata of an array that is to be written: of its group's version, with names for its axes,
//! and with the attributes of the array that it replaces.

use std::path::Path;

use einstream_tensor::{
    DType, Error, ErrorKind, Message, OptionName, Order, Result, format_shape, message,
};
use serde_json::{Value, json};

use super::metadata::{Metadata, Node, Version};
use super::remote::metadata_paths;
use super::store::{ARRAY_FILES, Store, UNFINISHED, child_key};
use super::{folder_at, key_at, xarray};
use crate::bytes::Folder;
use crate::formats::dimensions::{Neighbours, Replaced};
use crate::formats::json::{self, Document};
use crate::formats::{Compression, OutputArray, cf, exists_error};

#[derive(Clone)]
pub struct Draft {
    pub metadata: Metadata,
    /// The name and the text of each file of metadata, the one that makes it an array first.
    pub files: Vec<(&'static str, Vec<u8>)>,
}

/// The keys of the groups above `key`, the nearest first.
fn parent_keys(key: &str) -> impl Iterator<Item = &str> {
    let ends = key.rmatch_indices('/').map(|(at, _)| at).chain((!key.is_empty()).then_some(0));
    ends.map(|end| &key[..end])
}

fn is_empty_folder(folder: &dyn Folder, path: &Path) -> bool {
    // The error ends the listing at its first entry.
    folder.list(path, &mut |_, _| Err(Error::stopped())).is_ok()
}

/// Checks that the array's place is free, or may be taken.
pub fn check_place(output: &OutputArray) -> Result<()> {
    let folder = &*output.folder;
    let store = Store::in_folder(&output.folder, &output.location.path);
    let key = key_at(&output.location)?;
    let place = folder_at(&output.location)?;
    if let Some(bucket) = folder.bucket() {
        let nodes = place
            .ancestors()
            .flat_map(|node| Vec::from_iter(metadata_paths(node).chain([node.into()])));
        let objects: Vec<_> = nodes
            .chain([place.join(UNFINISHED)])
            .filter(|path| path.starts_with(&output.location.path))
            .collect();
        bucket.look_ahead(&objects, std::slice::from_ref(&place));
    }
    let refuse = |path: &Path, why: &str| {
        let message = format!("{} {why}; choose another output", path.display());
        Err(Error::new(ErrorKind::Exists, message))
    };
    for parent in parent_keys(&key) {
        let path =
            if parent.is_empty() { output.location.path.clone() } else { store.path(parent) };
        if folder.has_object(&path) || store.is_array(parent) {
            return refuse(&path, "is not a group");
        }
    }
    let is_array = store.is_array(&key);
    // In a bucket, the chunks of a run that has not finished lie there.
    let is_unfinished = || folder.has_object(&place.join(UNFINISHED)) && !store.has_metadata(&key);
    if is_array && !output.options.overwrite && !output.options.updates {
        Err(exists_error(&output.location))
    } else if !is_array
        && folder.has(&place)
        && !is_empty_folder(folder, &place)
        && !is_unfinished()
    {
        let arrays = store.arrays(&key).len();
        refuse(&place, &format!("exists and is not an array (it holds {arrays})"))
    } else {
        Ok(())
    }
}

impl Draft {
    pub fn new(output: &OutputArray) -> Result<Self> {
        check_place(output)?;
        let folder = &*output.folder;
        let store = Store::in_folder(&output.folder, &output.location.path);
        let key = key_at(&output.location)?;
        if output.options.updates {
            return Self::unchanged(&store, &key, output);
        }
        // netCDF's library keeps a list of its own of a group's arrays and dimensions.
        let has_netcdf_list = |group: &str| {
            let documents = [".zgroup", ".zattrs"]
                .map(|name| Document::read(folder, &store.path(&child_key(group, name))));
            documents
                .iter()
                .flatten()
                .any(|document| document.has("_nczarr_group") || document.has("_NCZARR_GROUP"))
        };
        if parent_keys(&key).any(has_netcdf_list) {
            return Err(Error::request(format!(
                "{} is NCZarr, whose own list of variables einstream does not keep up; write to another store",
                output.location.path.display()
            )));
        }
        if output.dtype.numpy_kind().is_none() {
            let dtype = output.dtype;
            let message = message!(
                "Zarr cannot hold {dtype}; choose another ",
                OptionName::Dtype,
                " or format"
            );
            return Err(Error::request(message));
        }
        // Readers see only the members of a group that are of its version.
        let nearest = parent_keys(&key).chain([&key[..]]).find(|key| store.has_metadata(key));
        let version = match nearest {
            Some(key) if !store.has_file(&child_key(key, "zarr.json")) => Version::Two,
            _ => Version::Three,
        };
        let array = match version {
            Version::Two if output.options.shard_shape.is_some() => {
                let store = output.location.path.display();
                return Err(Error::request(format!("{store} is in Zarr 2, which has no shards")));
            }
            Version::Two => version_2(output)?,
            Version::Three => version_3(output)?,
        };
        let node = Node { version, array, attributes: Value::Null, text_bytes: 0 };
        let metadata = Metadata::of(&node).map_err(|error| Error::request(error.to_string()))?;

        // One that is damaged can still be replaced.
        let old = Node::read(&store, &key).ok();
        let dimensions = name_axes(&store, &key, output, old.as_ref())?;
        let mut attributes = match &old {
            Some(old) => kept_attributes(folder, &store, &key, old, output.dtype),
            None => Document::default(),
        };
        for (name, value) in &output.options.labels.attributes {
            attributes.set(name, value);
        }
        let mut array = Document::of(&node.array);
        let files = match version {
            Version::Two => {
                if let Some(names) = &dimensions {
                    attributes.set(xarray::DIMENSIONS, names);
                }
                vec![(".zarray", array.to_bytes()), (".zattrs", attributes.to_bytes())]
            }
            Version::Three => {
                if let Some(names) = &dimensions {
                    array.set("dimension_names", names);
                }
                array.set("attributes", &attributes);
                vec![("zarr.json", array.to_bytes())]
            }
        };
        Ok(Self { metadata, files })
    }

    /// Has the indices in the names of its chunks stand apart by `separator`.
    pub fn set_separator(&mut self, separator: char) -> Result<()> {
        let (name, text) = &mut self.files[0];
        let mut array = Document::parse(text, Path::new(name))?;
        match self.metadata.version {
            Version::Two => array.set("dimension_separator", &separator),
            Version::Three => {
                let encoding = if self.metadata.has_prefix { "default" } else { "v2" };
                let configuration = json!({ "separator": separator });
                array.set(
                    "chunk_key_encoding",
                    &json!({ "name": encoding, "configuration": configuration }),
                );
            }
        }
        *text = array.to_bytes();
        self.metadata.separator = separator;
        Ok(())
    }

    /// The metadata of an array that is added to, letter for letter.
    fn unchanged(store: &Store, key: &str, output: &OutputArray) -> Result<Self> {
        let location = &output.location;
        let refuse =
            |why: Message| Err(Error::request(message!("cannot add to {location}: ", why)));
        let node = Node::read(store, key)?;
        let metadata = Metadata::of(&node)?;
        let decoding = xarray::decoding(&node, &metadata);
        if !output.options.is_raw && decoding.is_some_and(|decoding| decoding.changes_values()) {
            return refuse(cf::cannot_add());
        }
        if output.options.chunks.is_some()
            || output.options.compression.is_some()
            || output.options.shard_shape.is_some()
            || !metadata.codecs.can_encode()
        {
            return refuse(
                "beta keeps an array's storage, which must be without delta or bitround".into(),
            );
        }
        if output.options.is_raw
            && (metadata.shape != output.shape || metadata.chunk.dtype != output.dtype)
        {
            return refuse("it has another shape or type".into());
        }
        let mut files = Vec::new();
        for name in ARRAY_FILES {
            if store.has_file(&child_key(key, name)) {
                files.push((
                    name,
                    json::read_bytes(&*output.folder, &store.path(&child_key(key, name)))?,
                ));
            }
        }
        Ok(Self { metadata, files })
    }
}

fn chunks(output: &OutputArray) -> Result<Vec<usize>> {
    let chunks = output.chunks()?.unwrap_or_else(|| output.default_chunks());
    Ok(chunks.iter().map(|&extent| extent.max(1)).collect())
}

/// The shapes of the chunks and of the shards of `output`, which was asked to have shards of `wanted`.
fn sharded_chunks(output: &OutputArray, wanted: &[usize]) -> Result<[Vec<usize>; 2]> {
    let usual = chunks(output)?;
    let longest_divisor = |(&shard, &most): (&usize, &usize)| {
        (1..=most.min(shard)).rfind(|&chunk| shard.is_multiple_of(chunk)).unwrap_or(1)
    };
    let chunks = output
        .options
        .chunks
        .clone()
        .unwrap_or_else(|| wanted.iter().zip(&usual).map(longest_divisor).collect());
    let holds_whole_chunks =
        |(&shard, &chunk): (&usize, &usize)| shard > 0 && shard.is_multiple_of(chunk);
    if wanted.len() != output.shape.len() || !wanted.iter().zip(&chunks).all(holds_whole_chunks) {
        return Err(Error::request(format!(
            "shards of {} do not suit an array of shape {} in chunks of {}; give a multiple of the chunk for each axis",
            format_shape(wanted),
            format_shape(&output.shape),
            format_shape(&chunks)
        )));
    }
    // Neither is longer than the array needs.
    let extent = |axis: usize| output.shape[axis].max(1);
    let axes = 0..wanted.len();
    let chunks: Vec<usize> = axes.clone().map(|axis| chunks[axis].min(extent(axis))).collect();
    let shards =
        axes.map(|axis| wanted[axis].min(extent(axis).next_multiple_of(chunks[axis]))).collect();
    Ok([chunks, shards])
}

fn version_2(output: &OutputArray) -> Result<Value> {
    let OutputArray { dtype, shape, options, .. } = output;
    let endian = if dtype.size() == 1 { '|' } else { '<' };
    let compressor = options.compression.map(|compression| match compression {
        Compression::Gzip => json!({ "id": "gzip", "level": 1 }),
        _ => json!({ "id": "zstd", "level": 1 }),
    });
    Ok(json!({
        "zarr_format": 2,
        "shape": &shape[..],
        "chunks": chunks(output)?,
        "dtype": format!("{endian}{}{}", dtype.numpy_kind().unwrap_or('V'), dtype.size()),
        "order": if options.order == Order::RowMajor { "C" } else { "F" },
        // xarray would read every element that equals a fill value as missing.
        "fill_value": null,
        "filters": null,
        "compressor": compressor,
    }))
}

fn version_3(output: &OutputArray) -> Result<Value> {
    let OutputArray { dtype, shape, options, .. } = output;
    let mut codecs = Vec::new();
    if options.order != Order::RowMajor && shape.len() > 1 {
        let order = &options.order.axes(shape.len())[..];
        codecs.push(json!({ "name": "transpose", "configuration": { "order": order } }));
    }
    codecs.push(json!({ "name": "bytes", "configuration": { "endian": "little" } }));
    codecs.extend(options.compression.map(|compression| match compression {
        Compression::Gzip => json!({ "name": "gzip", "configuration": { "level": 1 } }),
        _ => json!({ "name": "zstd", "configuration": { "level": 1, "checksum": true } }),
    }));
    let mut file_shape = chunks(output)?;
    if let Some(wanted) = options.shard_shape.as_deref().filter(|wanted| !wanted.is_empty()) {
        let chunk_shape;
        [chunk_shape, file_shape] = sharded_chunks(output, wanted)?;
        let little_endian = json!({ "name": "bytes", "configuration": { "endian": "little" } });
        let configuration = json!({
            "chunk_shape": chunk_shape,
            "codecs": codecs,
            "index_codecs": [little_endian, { "name": "crc32c" }],
            "index_location": "end",
        });
        codecs = vec![json!({ "name": "sharding_indexed", "configuration": configuration })];
    }
    let zero = match dtype {
        DType::Bool => json!(false),
        DType::C64 | DType::C128 => json!([0, 0]),
        _ => json!(0),
    };
    Ok(json!({
        "zarr_format": 3,
        "node_type": "array",
        "shape": &shape[..],
        "data_type": dtype.name(),
        "chunk_grid": { "name": "regular", "configuration": { "chunk_shape": file_shape } },
        "chunk_key_encoding": { "name": "default", "configuration": { "separator": "/" } },
        "fill_value": zero,
        "codecs": codecs,
    }))
}

/// The attributes of the array `old` that still hold for plain values of `dtype`.
fn kept_attributes(
    folder: &dyn Folder,
    store: &Store,
    key: &str,
    old: &Node,
    dtype: DType,
) -> Document {
    let read = |name| Document::read(folder, &store.path(&child_key(key, name))).ok();
    let mut attributes = match old.version {
        Version::Two => read(".zattrs"),
        Version::Three => read("zarr.json").and_then(|array| array.inner("attributes")),
    }
    .unwrap_or_default();
    attributes.remove(xarray::DIMENSIONS);
    let outdated = match Metadata::of(old) {
        Ok(metadata) => cf::outdated(metadata.chunk.dtype, dtype, &|name| {
            xarray::attribute(old, &metadata, name)
        }),
        Err(_) => cf::outdated(DType::Bool, dtype, &|_| None),
    };
    outdated.into_iter().for_each(|name| attributes.remove(name));
    attributes
}

/// The names of the array's axes; `None` for an array outside any group that has none to inherit.
fn name_axes(
    store: &Store,
    key: &str,
    output: &OutputArray,
    old: Option<&Node>,
) -> Result<Option<Vec<String>>> {
    let old_dimensions = old.and_then(xarray::dimensions);
    if key.is_empty()
        && output.options.labels.dimensions.is_none()
        && old_dimensions.as_ref().is_none_or(Vec::is_empty)
    {
        return Ok(None);
    }
    let mut neighbours = Neighbours::default();
    let axes_of = |array: &str| {
        let node = Node::read(store, array).ok().filter(|_| array != key)?;
        let shape = json::numbers(&node.array, "shape").unwrap_or_default();
        let axes = xarray::dimensions(&node).into_iter().flatten().zip(shape);
        Some(Vec::from_iter(axes.filter_map(|(dimension, extent)| Some((dimension?, extent)))))
    };
    // xarray's trees inherit the dimensions of the groups above.
    for (height, group) in parent_keys(key).enumerate().filter(|_| output.has_neighbours) {
        for child in store.child_keys(group) {
            if height == 0 && !store.is_array(&child) {
                neighbours.below.extend(
                    store.arrays(&child).iter().filter_map(|array| axes_of(array)).flatten(),
                );
            }
            let Some(axes) = axes_of(&child) else { continue };
            for (dimension, extent) in axes {
                neighbours.lengths.entry(dimension).or_insert(extent);
            }
            neighbours.variables.insert(child.rsplit('/').next().unwrap_or_default().into());
        }
    }
    let old_shape = old.and_then(|old| json::numbers(&old.array, "shape").ok());
    let replaced = old_shape.as_deref().zip(old_dimensions.as_deref());
    let replaced = replaced.map(|(shape, dimensions)| Replaced { shape, dimensions });
    let leaf = key.rsplit('/').next().unwrap_or_default();
    neighbours.name_axes(leaf, output, replaced, &|_, _| true).map(Some)
}
