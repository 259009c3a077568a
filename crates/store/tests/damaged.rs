//! A damaged or outlandish file is read or refused, and quickly. `scripts/fuzz` looks for more.

use std::fs;
use std::io::Write;
use std::path::Path;

use einstream_store::{Location, Source, open, read_to_vec};
use einstream_tensor::{Region, Result};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

/// From h5py with `libver="earliest"`, which has no checksums: the bytes 1 to 8 in chunks of 2.
const HDF5: &[u8] = include_bytes!("damaged.h5");

fn source(path: &Path) -> Result<Box<dyn Source>> {
    Ok(open(&path.into(), false)?.source)
}

/// The first elements of the array at `path`.
fn read(path: &Path) -> Result<Vec<u8>> {
    let source = source(path)?;
    let info = source.info();
    let Some(region) = Region::whole(&info.shape).slabs(8).next() else { return Ok(Vec::new()) };
    read_to_vec(&*source, &region)
}

fn read_file(bytes: &[u8]) -> Result<Vec<u8>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    read(file.path())
}

#[track_caller]
fn assert_refused(result: Result<Vec<u8>>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

fn npy(shape: &str) -> Vec<u8> {
    let header = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({shape})}}");
    [b"\x93NUMPY\x02\0", &(header.len() as u32).to_le_bytes()[..], header.as_bytes(), &[7]].concat()
}

fn safetensors() -> Vec<u8> {
    let header = br#"{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
    [&(header.len() as u64).to_le_bytes()[..], header, &[7]].concat()
}

/// A Zarr array of bytes with no chunk stored.
fn zarr(shape: &[u64], chunks: &[u64], separator: &str) -> TempDir {
    let metadata: Value = json!({
        "zarr_format": 3, "node_type": "array", "data_type": "uint8", "shape": shape,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": separator}},
    });
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("zarr.json"), metadata.to_string()).unwrap();
    folder
}

#[test]
fn limits_are_named() {
    assert_eq!(read_file(&npy(&"1,".repeat(64))).unwrap(), [7]);
    assert_refused(read_file(&npy(&"1,".repeat(65))), "the limit is 64");
    assert_refused(read_file(&npy("4294967296, 4294967296")), "4 EiB");
    assert_refused(read_file(b"\x93NUMPY\x02\0\x01\0\x10\0"), "the limit is 1048576");
    assert_refused(read_file(b"\x01\0\0\x04\0\0\0\0{"), "the limit is 67108864");
    assert_refused(read(zarr(&[1; 65], &[1; 65], "/").path()), "the limit is 64");
    assert_refused(read(zarr(&[1], &[1 << 32], "/").path()), "under 4 GiB");
}

#[test]
fn a_file_cut_short_is_an_error() {
    for file in [&npy("1,"), &safetensors(), HDF5] {
        read_file(file).unwrap();
        for len in 0..file.len() {
            assert!(read_file(&file[..len]).is_err(), "{len} of {} bytes", file.len());
        }
    }
}

#[test]
fn no_changed_byte_causes_a_panic() {
    for file in [&npy("1,"), &safetensors(), HDF5] {
        for at in (0..file.len()).filter(|&at| file[at] != 0) {
            for byte in [0, file[at] ^ 1, 0xff] {
                _ = read_file(&[&file[..at], &[byte], &file[at + 1..]].concat());
            }
        }
    }
}

#[test]
fn an_hdf5_chunk_listed_twice_is_an_error() {
    assert_eq!(read_file(HDF5).unwrap(), [1, 2, 3, 4, 5, 6, 7, 8]);
    let mut file = HDF5.to_vec();
    let tree = file.windows(5).position(|word| word == b"TREE\x01").unwrap();
    // After 24 bytes come entries of 32, each with the chunk's corner at byte 8.
    file[tree + 24 + 3 * 32 + 8] = 2;
    assert_refused(read_file(&file), "listed twice");
}

#[test]
fn every_key_of_an_npz_file_names_its_own_array() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let keys = ["a", "/a", "a.npy"];
    let mut archive = zip::ZipWriter::new(file.as_file());
    let stored =
        zip::write::SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored);
    for (rank, key) in keys.iter().enumerate() {
        archive.start_file(format!("{key}.npy"), stored).unwrap();
        archive.write_all(&npy(&"1,".repeat(rank))).unwrap();
    }
    archive.finish().unwrap();
    for (rank, key) in keys.into_iter().enumerate() {
        let source = open(&Location::new(file.path(), Some(key)), false).unwrap().source;
        assert_eq!(source.info().shape.len(), rank, "{key}");
    }
}

#[test]
fn zeros_are_found_in_a_vast_zarr_array() {
    let side = 1 << 30;
    let folder = zarr(&[side as u64; 2], &[1, 1], ".");
    fs::write(folder.path().join(format!("c.{}.5", side - 1)), [7]).unwrap();
    let source = source(folder.path()).unwrap();
    assert!(!source.is_zero(&Region::whole(&[side, side])));
    assert!(!source.is_zero(&Region::new(&[0, 5], &[side, 1])));
    assert!(source.is_zero(&Region::whole(&[side - 1, side])));
    assert!(source.is_zero(&Region::new(&[0, 6], &[side, side - 6])));
}

#[cfg(unix)]
#[test]
fn links_in_a_circle_in_a_zarr_array_are_not_followed() {
    let folder = zarr(&[1], &[1], ".");
    for name in ["a", "b", "c"] {
        std::os::unix::fs::symlink(".", folder.path().join(name)).unwrap();
    }
    assert_eq!(read(folder.path()).unwrap(), [0]);
    let stamp = einstream_store::strict_stamp(folder.path());
    assert_eq!(einstream_store::strict_stamp(folder.path()), stamp);
    fs::write(folder.path().join("c.0"), [7]).unwrap();
    assert_ne!(einstream_store::strict_stamp(folder.path()), stamp);
}

#[cfg(unix)]
#[test]
fn links_in_a_circle_in_a_zarr_group_are_not_followed() {
    let folder = tempdir().unwrap();
    let array = zarr(&[1], &[1], ".");
    fs::write(folder.path().join("zarr.json"), r#"{"node_type": "group"}"#).unwrap();
    fs::create_dir(folder.path().join("inner")).unwrap();
    for name in ["a", "b", "c"] {
        std::os::unix::fs::symlink("..", folder.path().join("inner").join(name)).unwrap();
    }
    std::os::unix::fs::symlink(array.path(), folder.path().join("inner/x")).unwrap();
    assert_eq!(
        einstream_store::names(&folder.path().into()).unwrap(),
        [Some("/inner/x".to_owned())]
    );
}
