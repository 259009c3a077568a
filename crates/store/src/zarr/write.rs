//! Writing an array as Zarr 3: in a folder aside, which then takes the array's place.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use einstream_tensor::{
    ArrayInfo, DType, Error, ErrorKind, Medium, Order, Region, Result, View, ViewMut, checked_bytes,
};
use serde_json::{Value, json};

use super::metadata::Metadata;
use super::read::Array;
use super::{folder_at, is_array, names};
use crate::claim::PART;
use crate::codec::{CODEC_BYTES, longest_encoding};
use crate::destination::{Compression, Prepared, Target, exists_error};
use crate::{Seal, Sink, Site, Source, json as json_file, os};

/// The metadata to write, after checking that the array's place is free or may be taken.
fn survey(target: &Target) -> Result<Value> {
    let (root, folder, Target { dtype, shape, options, .. }) =
        (&target.location.path, folder_at(&target.location)?, target);
    let refuse = |path: &Path, why: &str| {
        Err(Error::new(
            ErrorKind::Exists,
            format!("{} {why}; choose another output", path.display()),
        ))
    };
    for parent in folder.ancestors().skip(1).take_while(|parent| parent.starts_with(root)) {
        if parent.is_file() || is_array(parent) {
            return refuse(parent, "is not a group");
        } else if parent.join(".zgroup").is_file() {
            return refuse(parent, "is a group of Zarr 2, and einstream writes Zarr 3");
        }
    }
    let is_empty = folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    if is_array(&folder) && !options.overwrite && !options.updates {
        return Err(exists_error(&target.location));
    } else if folder.exists() && !is_empty && !is_array(&folder) {
        let arrays = names(&folder).len();
        return refuse(&folder, &format!("exists and is not an array (it holds {arrays})"));
    }
    if options.updates {
        let is_plain = |old: &Metadata| {
            old.shards.is_none()
                && !old.has_checksum
                && !old.is_big_endian
                && old.codec.is_none_or(|codec| codec.encode(&[]).is_ok())
        };
        if options.chunks.is_some()
            || options.compression.is_some()
            || !folder.join("zarr.json").is_file()
            || !is_plain(&Metadata::read(&folder)?)
        {
            return Err(Error::request(format!(
                "cannot add to {}: beta keeps an array's storage, which must be Zarr 3 without shards, plain or in zstd or gzip",
                target.location
            )));
        }
        return json_file::read(&folder.join("zarr.json"));
    }
    if dtype.numpy_kind().is_none() {
        return Err(Error::request(format!(
            "Zarr cannot hold {dtype}; choose another --dtype or format"
        )));
    }
    let chunks: Vec<usize> = target
        .chunks()?
        .unwrap_or_else(|| target.default_chunks())
        .iter()
        .map(|&extent| extent.max(1))
        .collect();
    let transpose = json!({ "name": "transpose", "configuration": { "order": &options.order.axes(shape.len())[..] } });
    let compressor = options.compression.map(|compression| match compression {
        Compression::Gzip => json!({ "name": "gzip", "configuration": { "level": 1 } }),
        _ => json!({ "name": "zstd", "configuration": { "level": 1, "checksum": true } }),
    });
    let bytes = json!({ "name": "bytes", "configuration": { "endian": "little" } });
    let codecs = [
        (options.order != Order::RowMajor && shape.len() > 1).then_some(transpose),
        Some(bytes),
        compressor,
    ];
    Ok(json!({
        "zarr_format": 3,
        "node_type": "array",
        "shape": &shape[..],
        "data_type": dtype.name(),
        "chunk_grid": { "name": "regular", "configuration": { "chunk_shape": chunks } },
        "chunk_key_encoding": { "name": "default", "configuration": { "separator": "/" } },
        "fill_value": if *dtype == DType::Bool { json!(false) } else if dtype.is_complex() { json!([0, 0]) } else { json!(0) },
        "codecs": codecs.into_iter().flatten().collect::<Vec<_>>(),
        "attributes": {},
    }))
}

fn describe(metadata: &Metadata) -> ArrayInfo {
    let bytes = metadata.chunk_bytes();
    ArrayInfo {
        order: metadata.chunk.order(),
        chunks: Some(metadata.chunk.shape.clone()),
        workspace_bytes: bytes
            + metadata.codec.map_or(0, |_| longest_encoding(bytes) + 4 * CODEC_BYTES),
        ..ArrayInfo::new(metadata.chunk.dtype, &metadata.shape, Medium::Coded)
    }
}

pub fn prepare(target: &Target) -> Result<Prepared> {
    let metadata =
        Metadata::version_3(&survey(target)?).map_err(|error| Error::request(error.to_string()))?;
    Ok(Prepared {
        location: target.location.clone(),
        info: describe(&metadata),
        copied_bytes: 0,
        begin,
        is_spooled: false,
    })
}

struct ZarrSink {
    /// The array aside, to read back chunks that several boxes share.
    array: Array,
    info: ArrayInfo,
    aside: PathBuf,
    target: Target,
    /// The array's own folder.
    place: PathBuf,
}

fn write_file(path: &Path, bytes: &[u8]) -> io::Result<File> {
    let mut file = File::create(path).or_else(|_| {
        path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| File::create(path))
    })?;
    file.write_all(bytes).map(|()| file)
}

fn begin(target: &Target, site: &Site, _resumes: bool) -> Result<Box<dyn Sink>> {
    let (aside, description) = (site.hidden(PART), survey(target)?);
    let metadata = Metadata::version_3(&description)?;
    let sink = ZarrSink {
        info: describe(&metadata),
        array: Array::new(aside.clone(), metadata),
        aside,
        target: target.clone(),
        place: site.place.clone(),
    };
    // An array that is added to keeps its own text, since parsing changes attributes such as NaN.
    let text = match target.options.updates {
        true => fs::read(folder_at(&target.location)?.join("zarr.json")),
        false => Ok(format!("{description:#}\n").into_bytes()),
    };
    text.and_then(|text| write_file(&sink.aside.join("zarr.json"), &text))
        .map_err(|cause| sink.failed(ErrorKind::Output, &cause))?;
    Ok(Box::new(sink))
}

impl ZarrSink {
    fn failed(&self, kind: ErrorKind, cause: &io::Error) -> Error {
        Error::io(kind, "write", &self.target.location.path, cause)
    }

    /// Makes the groups above `folder` that are missing.
    fn make_groups(&self, folder: &Path) -> io::Result<()> {
        let parents = folder
            .ancestors()
            .skip(1)
            .take_while(|parent| parent.starts_with(&self.target.location.path));
        for parent in parents
            .filter(|parent| !parent.join("zarr.json").exists())
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
        {
            let draft = self.aside.join("group.json");
            write_file(&draft, br#"{"zarr_format": 3, "node_type": "group", "attributes": {}}"#)?
                .sync_all()?;
            fs::create_dir_all(parent)?;
            fs::rename(draft, parent.join("zarr.json"))?;
        }
        Ok(())
    }
}

impl Sink for ZarrSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        self.array.metadata().fill.iter().all(|&byte| byte == 0)
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let metadata = self.array.metadata();
        let bytes = &mut workspace[..checked_bytes(self.info.dtype, &metadata.chunk.shape)?];
        let mut total = 0;
        for position in region.cells(&metadata.chunk.shape).indices() {
            let cell = Region::cell(&position, &metadata.chunk.shape);
            let (part, path) = (cell.intersect(region), self.aside.join(metadata.key(&position)));
            let mut chunk = ViewMut { bytes, layout: metadata.chunk.clone() };
            if part != cell.intersect(&Region::whole(&self.info.shape)) && path.exists() {
                // A box that covers only part of a chunk joins what other boxes put there.
                let workspace = &mut vec![0; self.array.info().workspace_bytes];
                self.array.read_file(&position, &cell, &mut chunk, workspace)?;
            } else if part != cell {
                chunk.fill(&metadata.fill);
            }
            chunk.slice(&part.relative_to(&cell)).copy_from(&data.slice(&part.relative_to(region)));
            if self.target.options.leaves_out(bytes, self.info.dtype, &metadata.fill) {
                _ = fs::remove_file(&path);
                continue;
            }
            let encoded = metadata
                .codec
                .map(|codec| codec.encode(bytes))
                .transpose()
                .map_err(|cause| self.failed(ErrorKind::Io, &cause))?;
            let stored = encoded.as_deref().unwrap_or(bytes);
            let file =
                write_file(&path, stored).map_err(|cause| self.failed(ErrorKind::Io, &cause))?;
            os::write_back(&file, 0..stored.len());
            total += stored.len() as u64;
        }
        Ok(total)
    }

    fn read_back(
        &self,
        region: &Region,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        let (metadata, mut total) = (self.array.metadata(), 0);
        for position in region.cells(&metadata.chunk.shape).indices() {
            let part = Region::cell(&position, &metadata.chunk.shape).intersect(region);
            let mut into = into.slice(&part.relative_to(region));
            match self.aside.join(metadata.key(&position)).exists() {
                true => total += self.array.read_file(&position, &part, &mut into, workspace)?,
                false => into.fill(&metadata.fill),
            }
        }
        Ok(total)
    }

    fn adopt(&self, folder: &Path, region: &Region) -> Result<()> {
        let (metadata, cells) =
            (self.array.metadata(), region.cells(&self.array.metadata().chunk.shape));
        for (own, position) in Region::whole(&cells.shape).indices().zip(cells.indices()) {
            let (from, to) =
                (folder.join(metadata.key(&own)), self.aside.join(metadata.key(&position)));
            let link = || {
                fs::create_dir_all(crate::folder_of(&to))?;
                fs::hard_link(&from, &to).or_else(|_| fs::copy(&from, &to).map(drop))
            };
            let linked =
                from.try_exists().and_then(|is_stored| if is_stored { link() } else { Ok(()) });
            linked.map_err(|cause| self.failed(ErrorKind::Io, &cause))?;
        }
        // Or its chunks would have passed for zeros.
        folder
            .join("zarr.json")
            .metadata()
            .map(drop)
            .map_err(|cause| Error::io(ErrorKind::Io, "read", folder, &cause))
    }

    /// The array that is replaced ends up aside, and goes with the claim.
    fn commit(self: Box<Self>, seal: Seal<'_>) -> Result<()> {
        survey(&self.target)?;
        let failed = |cause| self.failed(ErrorKind::Io, &cause);
        os::sync_tree(&self.aside).map_err(failed)?;
        self.make_groups(&folder_at(&self.target.location)?).map_err(failed)?;
        seal(&self.aside)?;
        os::replace_folder(&self.aside, &self.place).map_err(failed)?;
        os::sync_folder(crate::folder_of(&self.place));
        Ok(())
    }
}
