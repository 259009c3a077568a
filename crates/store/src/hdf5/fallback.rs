//! Datasets that the library reads itself: compact, virtual, unallocated, and those in raw files.

use std::path::{Path, PathBuf};

use einstream_tensor::{
    ArrayInfo, ErrorKind, Layout, Medium, Region, Result, SIEVE_BYTES, View, ViewMut,
};
use rust_hdf5::{H5Dataset, H5Type};

use super::read::open_referred;
use super::{guarded, wide};
use crate::raw::RawFile;
use crate::{Location, Source};

/// The most that is asked of the library at a time.
const PIECE_BYTES: usize = 2 * SIEVE_BYTES;

pub struct Fallback {
    dataset: H5Dataset,
    info: ArrayInfo,
    name: String,
    paths: Vec<PathBuf>,
}

impl Fallback {
    /// Checks that all the data is there: the library reads what is missing as the fill value.
    pub fn new(
        dataset: H5Dataset,
        mut info: ArrayInfo,
        location: &Location,
        depth: usize,
    ) -> Result<Self> {
        let (mappings, segments) = guarded(ErrorKind::Input, "it", || {
            Ok((dataset.virtual_mappings()?, dataset.external_files()?))
        })?;
        let (mut left, mut paths) = (info.bytes() as u64, vec![location.path.clone()]);
        for segment in segments {
            let len = left.min(segment.size);
            if len > 0 {
                RawFile::open(Path::new(&segment.name))?
                    .require(segment.offset.saturating_add(len))?;
            }
            left -= len;
            paths.push(segment.name.into());
        }
        let mut sources: Vec<_> =
            mappings.iter().map(|m| (&*m.source_file_name, &*m.source_dset_name)).collect();
        sources.sort_unstable();
        sources.dedup();
        // A pattern stands for however many files there are.
        sources.retain(|(file, name)| !file.contains("%b") && !name.contains("%b"));
        for source in sources {
            let opened = open_referred(&location.path, source, depth)?;
            let (own, mut referred) = (opened.source.info(), Vec::new());
            opened.source.paths(&mut referred);
            paths.extend(referred.into_iter().map(PathBuf::from));
            info.index_bytes += 3 * own.index_bytes;
            // The library decodes a chunk anew for each piece, so pieces are made like the chunks.
            if let Some(chunks) = own.chunks.as_ref().filter(|_| {
                own.medium == Medium::Coded && own.workspace_bytes > info.workspace_bytes
            }) {
                let extent = |axis: usize| {
                    (axis + chunks.len()).checked_sub(info.shape.len()).map_or(1, |at| chunks[at])
                };
                info.chunks = Some(
                    (0..info.shape.len())
                        .map(|axis| extent(axis).min(info.shape[axis]).max(1))
                        .collect(),
                );
                (info.medium, info.workspace_bytes) = (Medium::Coded, own.workspace_bytes);
            }
        }
        let piece_bytes = info
            .chunks
            .as_ref()
            .map_or(PIECE_BYTES, |chunks| chunks.iter().product::<usize>() * info.dtype.size());
        info.workspace_bytes += 3 * piece_bytes.min(info.bytes() as usize);
        Ok(Self { dataset, info, name: location.to_string(), paths })
    }

    /// The elements of `region` in this machine's byte order. The library only minds their width.
    fn bytes(&self, region: &Region) -> rust_hdf5::Result<Vec<u8>> {
        let (start, shape) = (wide(&region.start), wide(&region.shape));
        fn read<T: H5Type>(
            dataset: &H5Dataset,
            start: &[u64],
            shape: &[u64],
        ) -> rust_hdf5::Result<Vec<T>> {
            if shape.is_empty() { dataset.read_raw() } else { dataset.read_slice(start, shape) }
        }
        let dataset = &self.dataset;
        Ok(match self.info.dtype.size() {
            1 => read::<u8>(dataset, &start, &shape)?,
            2 => bytemuck::cast_slice(&read::<u16>(dataset, &start, &shape)?).to_vec(),
            4 => bytemuck::cast_slice(&read::<u32>(dataset, &start, &shape)?).to_vec(),
            8 => bytemuck::cast_slice(&read::<u64>(dataset, &start, &shape)?).to_vec(),
            _ => {
                let numbers = read::<rust_hdf5::Complex64>(dataset, &start, &shape)?;
                numbers
                    .iter()
                    .flat_map(|number| [number.re, number.im])
                    .flat_map(f64::to_ne_bytes)
                    .collect()
            }
        })
    }
}

impl Source for Fallback {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn paths<'a>(&'a self, paths: &mut Vec<&'a std::path::Path>) {
        paths.extend(self.paths.iter().map(PathBuf::as_path));
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        let dtype = self.info.dtype;
        for slab in region.pieces_or_slabs(self.info.chunks.as_deref(), PIECE_BYTES / dtype.size())
        {
            let bytes = guarded(ErrorKind::Input, &self.name, || self.bytes(&slab))?;
            let layout = Layout::row_major(dtype, &slab.shape);
            into.slice(&slab.relative_to(region)).copy_from(&View { bytes: &bytes, layout });
        }
        Ok((region.len() * dtype.size()) as u64)
    }
}
