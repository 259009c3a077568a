//! What is at an output already is kept, or the output is refused.

use std::fs;
use std::path::Path;

use einstream_store::{
    Archive, Claim, Destination, Location, Member, WriteOptions, open, read_to_vec,
};
use einstream_tensor::{DType, ErrorKind, Layout, Region, Result, View};
use tempfile::tempdir;

/// Writes `data` as the array at `location`.
fn write_array(location: &Location, data: &View<'_>, options: &WriteOptions) -> Result<()> {
    let Layout { dtype, shape, .. } = &data.layout;
    let destination = Destination::new(location, *dtype, shape, options)?;
    let claim = Claim::take(destination.location())?;
    let sink = destination.begin(&claim, false)?;
    sink.write(&Region::whole(shape), data, &mut vec![0; destination.info().workspace_bytes])?;
    claim.publish(sink)
}

/// Writes three bytes as the array `name` in `path`.
fn write(path: &Path, name: Option<&str>, options: &WriteOptions) -> Result<()> {
    let data = View { bytes: &[1, 2, 3], layout: Layout::row_major(DType::U8, &[3]) };
    write_array(&Location::new(path, name), &data, options)
}

/// The array `name` in a copy of the sample `file`, which is made in `folder`.
fn copy_of_sample(folder: &Path, file: &str, name: &str) -> Location {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(file);
    fs::write(folder.join(file), fs::read(sample).unwrap()).unwrap();
    Location::new(folder.join(file), Some(name))
}

/// The type and the bytes of the array at `location`.
fn read(location: &Location) -> (DType, Vec<u8>) {
    let source = open(location, false).unwrap().source;
    (source.info().dtype, read_to_vec(&*source, &Region::whole(&source.info().shape)).unwrap())
}

#[test]
fn booleans_in_netcdf_3_are_added_to_but_packed_numbers_are_not() {
    let folder = tempdir().unwrap();
    let options = WriteOptions { updates: true, ..WriteOptions::default() };
    let mask = copy_of_sample(folder.path(), "mask.nc", "mask");
    let data = View { bytes: &[1, 1, 0], layout: Layout::row_major(DType::Bool, &[3]) };
    write_array(&mask, &data, &options).unwrap();
    assert_eq!(read(&mask), (DType::Bool, vec![1, 1, 0]));

    let packed = copy_of_sample(folder.path(), "3.nc", "packed");
    let error = Destination::new(&packed, DType::F32, &[4, 544], &options).err().unwrap();
    assert!(error.to_string().contains("packed or masked"), "{error}");
}

#[test]
fn big_endian_hdf5_chunks_are_dropped_by_their_values() {
    let folder = tempdir().unwrap();
    let location = copy_of_sample(folder.path(), "unwritten.h5", "a");
    // With its bytes swapped, 1 is tiny and the small number is huge.
    let small = f64::from_bits(0x3000_0000_0000_007f);
    let numbers = [1.0, 1.0, small, small];
    let data =
        View { bytes: bytemuck::cast_slice(&numbers), layout: Layout::row_major(DType::F64, &[4]) };
    let options = WriteOptions { updates: true, drop_below: Some(1e-6), ..WriteOptions::default() };
    write_array(&location, &data, &options).unwrap();
    assert_eq!(read(&location).1, bytemuck::cast_slice::<f64, u8>(&[1.0, 1.0, 0.0, 0.0]));
}

#[test]
fn a_zarr_group_with_damaged_metadata_is_not_overwritten_as_an_array() {
    let folder = tempdir().unwrap();
    let store = folder.path().join("a.zarr");
    let options = WriteOptions { overwrite: true, ..WriteOptions::default() };
    write(&store, Some("x"), &options).unwrap();
    fs::write(store.join("zarr.json"), "{").unwrap();
    let message = write(&store, None, &options).unwrap_err().to_string();
    assert!(message.contains("is not an array"), "{message}");
    assert!(store.join("x/c/0").is_file());

    fs::write(store.join("x/zarr.json"), "{").unwrap();
    write(&store, Some("x"), &options).unwrap();
}

#[test]
fn a_zarr_array_that_is_added_to_keeps_its_attributes() {
    let folder = tempdir().unwrap();
    let store = folder.path().join("a.zarr");
    write(&store, None, &WriteOptions::default()).unwrap();
    let path = store.join("zarr.json");
    let attributes = r#"{"note": "gaps are NaN", "gap": NaN}"#;
    let text = fs::read_to_string(&path).unwrap().replace("{}", attributes);
    assert!(text.contains(attributes));
    fs::write(&path, &text).unwrap();
    write(&store, None, &WriteOptions { updates: true, ..WriteOptions::default() }).unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), text);
}

#[test]
fn an_hdf5_dataset_whose_edge_chunks_skip_its_filters_is_not_added_to() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a.h5");
    let file = rust_hdf5::H5File::create(&path).unwrap();
    let builder = file.new_dataset::<u8>().shape([3]).chunk(&[2]).deflate(1);
    builder.dont_filter_partial_chunks().create("a").unwrap().write_raw(&[4u8, 5, 6]).unwrap();
    file.close().unwrap();
    let options = WriteOptions { updates: true, ..WriteOptions::default() };
    let message = write(&path, Some("a"), &options).unwrap_err().to_string();
    assert!(message.contains("edge chunks"), "{message}");
}

#[test]
fn an_archive_whose_claim_was_taken_over_is_not_put_in_place() {
    for name in ["a.safetensors", "a.h5", "a.zarr"] {
        let folder = tempdir().unwrap();
        let path = folder.path().join(name);
        let members = vec![Member::new("x", DType::U8, &[3])];
        let archive = Archive::begin(&path, members, &"none".into(), false).unwrap();
        archive.fill(0, |_| Ok(())).unwrap();
        // What another run does first, once this one has stalled for too long.
        for entry in folder.path().read_dir().unwrap() {
            let hidden = entry.unwrap().path();
            if hidden.extension().is_some_and(|kind| kind == "einstream-lease") {
                fs::remove_file(hidden).unwrap();
            }
        }
        assert_eq!(archive.commit().unwrap_err().kind(), ErrorKind::Busy, "{name}");
        assert!(!path.exists(), "{name}");
    }
}
