//! Datasets that the library reads itself: compact, virtual, unallocated, and those in other files.

use std::path::Path;

use einstream_tensor::{
    ArrayInfo, Error, ErrorKind, Layout, Region, Result, SIEVE_BYTES, View, ViewMut,
};
use rust_hdf5::{H5Dataset, H5Type};

use super::{guarded, open_file};
use crate::Source;
use crate::staging::folder_of;

/// The most that is asked of the library at a time.
const PIECE_BYTES: usize = 2 * SIEVE_BYTES;

pub struct Fallback {
    dataset: H5Dataset,
    info: ArrayInfo,
    name: String,
}

impl Fallback {
    pub fn new(dataset: H5Dataset, info: ArrayInfo, name: String) -> Self {
        let workspace_bytes = 3 * PIECE_BYTES.min(info.bytes() as usize);
        Self { dataset, info: ArrayInfo { workspace_bytes, ..info }, name }
    }

    /// The elements of `region` in this machine's byte order. The library only minds their width.
    fn bytes(&self, region: &Region) -> rust_hdf5::Result<Vec<u8>> {
        let [start, shape] = [&region.start, &region.shape]
            .map(|dims| dims.iter().map(|&n| n as u64).collect::<Vec<_>>());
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

    fn read(&self, region: &Region, mut into: ViewMut<'_>, _: &mut [u8]) -> Result<u64> {
        let dtype = self.info.dtype;
        for slab in region.slabs(PIECE_BYTES / dtype.size()) {
            let bytes = guarded(ErrorKind::Input, &self.name, || self.bytes(&slab))?;
            let layout = Layout::row_major(dtype, &slab.shape);
            into.slice(&slab.relative_to(region)).copy_from(&View { bytes: &bytes, layout });
        }
        Ok((region.len() * dtype.size()) as u64)
    }
}

/// An error if a source of a virtual dataset is missing, which HDF5 would read as the fill value.
pub fn check_virtual_sources(dataset: &H5Dataset, path: &Path) -> Result<()> {
    for mapping in guarded(ErrorKind::Input, path.display(), || dataset.virtual_mappings())? {
        let (file, name) = (&mapping.source_file_name, &mapping.source_dset_name);
        // A pattern stands for however many files there are.
        if file.contains("%b") || name.contains("%b") {
            continue;
        }
        let given = Path::new(file);
        let beside = [given, Path::new(given.file_name().unwrap_or_default())]
            .map(|part| folder_of(path).join(part));
        let found = if file == "." {
            Some(path)
        } else {
            beside.iter().map(|p| &**p).chain([given]).find(|p| p.is_file())
        };
        let missing = |what: String| {
            Error::new(
                ErrorKind::NotFound,
                format!("it is a virtual dataset whose source {what} is missing"),
            )
        };
        let source = open_file(found.ok_or_else(|| missing(format!("file {file}")))?)?;
        source.dataset(name).map_err(|_| missing(format!("{file}:{name}")))?;
    }
    Ok(())
}
