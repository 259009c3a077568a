//! Files and arrays that people have, and that einstream does not read: what each is, and the way out.

use std::fmt::Display;

use einstream_tensor::Error;

use crate::raw::RawFile;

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

/// Where a format's magic bytes lie, those bytes, its name and the way out.
const KNOWN: [(u64, &[u8], &str, &str); 8] = [
    (
        0,
        b"MATLAB 5.0 MAT-file",
        "a MATLAB 5 file",
        "save it again with save(name, '-v7.3'), or load it with scipy.io.loadmat",
    ),
    (0, b"\x0e\x03\x13\x01", "an HDF4 file", "convert it with h4toh5"),
    (0, b"GRIB", "a GRIB file", "convert it to netCDF, as with grib_to_netcdf or xarray"),
    (0, b"II*\0", "a TIFF image", "convert it to Zarr or npy, as with tifffile"),
    (0, b"MM\0*", "a TIFF image", "convert it to Zarr or npy, as with tifffile"),
    (0, b"PAR1", "a Parquet table", "save its numbers with numpy.save"),
    (0, b"\x1f\x8b\x08", "compressed with gzip as a whole", "unpack it first, with gunzip"),
    (0, b"version https://git-lfs", "a Git LFS pointer", "fetch the file itself with git lfs pull"),
];

/// The error for a file in no format of ours, if it is in one that is well known.
pub fn recognise(file: &RawFile) -> Option<Error> {
    // Before PyTorch 1.6, a checkpoint was a pickle that began with this number.
    if file.has_magic(2, b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19") {
        return Some(torch_checkpoint(file.path().display()));
    }
    let (_, _, what, way_out) = KNOWN.iter().find(|(at, magic, ..)| file.has_magic(*at, magic))?;
    let path = file.path().display();
    Some(Error::input(format!("{path} is {what}, which einstream does not read; {way_out}")))
}
