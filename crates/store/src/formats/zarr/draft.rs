//! The metadata of an array that is to be written: of its group's version, with names for its axes,
//! and with the attributes of the array that it replaces.

use std::path::Path;

use einstream_tensor::{DType, Error, ErrorKind, Message, OptionName, Order, Result, message};
use serde_json::{Value, json};

use super::metadata::{Metadata, Node, Version};
use super::store::{Store, child_key};
use super::{folder_at, key_at, xarray};
use crate::bytes::Folder;
use crate::formats::dimensions::{Neighbours, Replaced};
use crate::formats::json::{self, Document};
use crate::formats::{Compression, OutputArray, cf, exists_error};

pub struct Draft {
    pub metadata: Metadata,
    /// The name and the text of each file of metadata.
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
    let place = folder_at(&output.location)?;
    let is_array = store.is_array(&key);
    if is_array && !output.options.overwrite && !output.options.updates {
        Err(exists_error(&output.location))
    } else if !is_array && folder.has(&place) && !is_empty_folder(folder, &place) {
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
            || metadata.shards.is_some()
            || !metadata.codecs.can_encode()
        {
            return refuse(
                "beta keeps an array's storage, which must be without shards, delta or bitround"
                    .into(),
            );
        }
        if output.options.is_raw
            && (metadata.shape != output.shape || metadata.chunk.dtype != output.dtype)
        {
            return refuse("it has another shape or type".into());
        }
        let mut files = Vec::new();
        for name in ["zarr.json", ".zarray", ".zattrs"] {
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
        "chunk_grid": { "name": "regular", "configuration": { "chunk_shape": chunks(output)? } },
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
        for name in store.children(group) {
            let child = child_key(group, &name);
            if height == 0 && !store.is_array(&child) {
                neighbours.below.extend(
                    store.arrays(&child).iter().filter_map(|array| axes_of(array)).flatten(),
                );
            }
            let Some(axes) = axes_of(&child) else { continue };
            for (dimension, extent) in axes {
                neighbours.lengths.entry(dimension).or_insert(extent);
            }
            neighbours.variables.insert(name);
        }
    }
    let old_shape = old.and_then(|old| json::numbers(&old.array, "shape").ok());
    let replaced = old_shape.as_deref().zip(old_dimensions.as_deref());
    let replaced = replaced.map(|(shape, dimensions)| Replaced { shape, dimensions });
    let leaf = key.rsplit('/').next().unwrap_or_default();
    neighbours.name_axes(leaf, output, replaced, &|_, _| true).map(Some)
}
