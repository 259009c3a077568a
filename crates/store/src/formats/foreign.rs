//! Files and arrays that people have, and that einstream does not read: what each is, and the way out.

use std::fmt::Display;

use einstream_tensor::Error;

use crate::bytes::Object;

/// The error for a sparse matrix at `place`.
pub fn sparse_matrix(place: impl Display) -> Error {
    Error::input(format!(
        "{place} is a sparse matrix, which einstream does not read; write it to a chunked HDF5 or Zarr array, a block at a time, where chunks of zeros take no room"
    ))
}

/// The error for a file of PyTorch's.
pub fn torch_checkpoint(place: impl Display) -> Error {
    Error::input(format!(
        "{place} is a PyTorch checkpoint (.pt), a pickle that einstream does not read; convert it with safetensors.torch.save_file(torch.load(path), \"model.safetensors\")"
    ))
}

/// A format that is known by the bytes that its files begin with.
struct Known {
    magic: &'static [u8],
    /// What such a file is.
    what: &'static str,
    way_out: &'static str,
}

const KNOWN: [Known; 8] = [
    Known {
        magic: b"MATLAB 5.0 MAT-file",
        what: "a MATLAB 5 file",
        way_out: "save it again with save(name, '-v7.3'), or load it with scipy.io.loadmat",
    },
    Known { magic: b"\x0e\x03\x13\x01", what: "an HDF4 file", way_out: "convert it with h4toh5" },
    Known {
        magic: b"GRIB",
        what: "a GRIB file",
        way_out: "convert it to netCDF, as with grib_to_netcdf or xarray",
    },
    Known {
        magic: b"II*\0",
        what: "a TIFF image",
        way_out: "convert it to Zarr or npy, as with tifffile",
    },
    Known {
        magic: b"MM\0*",
        what: "a TIFF image",
        way_out: "convert it to Zarr or npy, as with tifffile",
    },
    Known { magic: b"PAR1", what: "a Parquet table", way_out: "save its numbers with numpy.save" },
    Known {
        magic: b"\x1f\x8b\x08",
        what: "compressed with gzip as a whole",
        way_out: "unpack it first, with gunzip",
    },
    Known {
        magic: b"version https://git-lfs",
        what: "a Git LFS pointer",
        way_out: "fetch the file itself with git lfs pull",
    },
];

/// The error for a file in no format of ours, if it is in one that is well known.
pub fn recognise(file: &dyn Object) -> Option<Error> {
    // Before PyTorch 1.6, a checkpoint was a pickle that began with this number.
    if file.has_magic(2, b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") {
        return Some(torch_checkpoint(file.path().display()));
    }
    let Known { what, way_out, .. } = KNOWN.iter().find(|known| file.has_magic(0, known.magic))?;
    let path = file.path().display();
    Some(Error::input(format!("{path} is {what}, which einstream does not read; {way_out}")))
}
