//! Every reader gives the same values from the local disk and from memory, and asks for them in few
//! calls. Other software wrote the samples: see `make_samples.py`.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_store::bytes::{Folder, MemoryFolder, Ranges, SharedFolder, local_folder};
use einstream_store::{Input, Location, Source, list_in, open_in, read_to_vec, view};
use einstream_tensor::{DType, ErrorKind, IndexMap, Layout, Region, Stride, ViewMut};

const SHAPE: [usize; 2] = [4, 544];

/// What every sample holds.
fn value(row: usize, column: usize) -> f32 {
    let code = if column.is_multiple_of(32) { 252 } else { (37 * row + 5 * column) % 251 };
    (code as f32 - 125.0) * 0.25
}

/// The values in `region`, in row-major order.
fn values(region: &Region) -> Vec<f32> {
    region.indices().map(|index| value(index[0], index[1])).collect()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&element| f32::from_ne_bytes(element)).collect()
}

fn read(source: &dyn Source, region: &Region) -> Vec<f32> {
    floats(&read_to_vec(source, region).unwrap())
}

/// The samples, somewhere.
struct Samples {
    folder: SharedFolder,
    root: PathBuf,
}

impl Samples {
    fn on_disk() -> Self {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples");
        Self { folder: local_folder(), root }
    }

    /// They lie under a path that is not on the disk, so that a reader that goes there finds nothing.
    fn in_memory() -> (Self, MemoryFolder) {
        let memory = MemoryFolder::default();
        let root = PathBuf::from("only-in-memory");
        copy_tree(&Self::on_disk().root, &memory, &root);
        (Self { folder: Arc::new(memory.clone()), root }, memory)
    }

    fn both() -> [Self; 2] {
        [Self::on_disk(), Self::in_memory().0]
    }

    /// `array` is a file, and after a colon a name.
    fn location(&self, array: &str) -> Location {
        let (file, name) = array.split_once(':').unwrap_or((array, ""));
        Location::new(self.root.join(file), Some(name))
    }

    fn open(&self, array: &str) -> Input {
        open_in(&self.folder, &self.location(array), false).unwrap()
    }
}

fn copy_tree(from: &Path, memory: &MemoryFolder, to: &Path) {
    if from.is_file() {
        return memory.put(to, &fs::read(from).unwrap()).unwrap();
    }
    for entry in from.read_dir().unwrap() {
        let name = entry.unwrap().file_name();
        copy_tree(&from.join(&name), memory, &to.join(&name));
    }
}

/// Three columns of all rows, which lie in four chunks of the chunked samples.
fn narrow_box() -> Region {
    Region::new(&[0, 199], &[4, 3])
}

/// Reads `array` in several ways from both stores. The narrow box must take `calls` calls.
fn check(array: &str, calls: u64) {
    let whole = Region::whole(&SHAPE);
    for samples in Samples::both() {
        let source = samples.open(array).source;
        assert_eq!((source.info().dtype, &source.info().shape[..]), (DType::F32, &SHAPE[..]));
        let last_element = Region::new(&[3, 543], &[1, 1]);
        for region in [&whole, &narrow_box(), &Region::new(&[1, 7], &[3, 500]), &last_element] {
            assert_eq!(read(&*source, region), values(region), "{array}, {region:?}");
        }
        assert!(read(&*source, &Region::new(&[1, 1], &[2, 0])).is_empty());
        check_transposed(&*source);
        check_stepped_backwards(&*source);
    }

    let (samples, memory) = Samples::in_memory();
    let source = samples.open(array).source;
    let before = memory.read_calls();
    read(&*source, &narrow_box());
    assert_eq!(memory.read_calls() - before, calls, "{array}");
}

/// Memory in another order than the file's makes the elements pass through the sieve.
fn check_transposed(source: &dyn Source) {
    let region = narrow_box();
    let mut bytes = vec![0xff; region.len() * size_of::<f32>()];
    let layout = Layout::dense(DType::F32, &region.shape, &[1, 0]);
    let workspace = &mut vec![0; source.info().workspace_bytes];
    source.read(&region, ViewMut { bytes: &mut bytes, layout }, workspace).unwrap();
    let by_columns = (199..202).flat_map(|column| (0..4).map(move |row| value(row, column)));
    assert_eq!(floats(&bytes), Vec::from_iter(by_columns));
}

/// `[3::-2, 40:25:-5]`, whose strides are negative.
fn check_stepped_backwards(source: &dyn Source) {
    let strides = [Stride { start: 3, step: -2, len: 2 }, Stride { start: 40, step: -5, len: 3 }];
    let sliced = view(source, &[IndexMap::Slice(strides.into_iter().collect())]);
    let expected = [3, 1].map(|row| [40, 35, 30].map(|column| value(row, column)));
    assert_eq!(read(&*sliced, &Region::whole(&[2, 3])), expected.concat());
}

#[test]
fn npy() {
    check("plain.npy", 1);
    check("fortran-big-endian.npy", 1);
}

#[test]
fn npz() {
    check("stored.npz:a", 1);
    // The first read inflates the member, which is short.
    check("deflated.npz", 1);
}

#[test]
fn safetensors() {
    check("model/1.safetensors:a", 1);
    check("model/model.safetensors.index.json:a", 1);
}

#[test]
fn gguf() {
    check("model.gguf:plain", 1);
    check("model.gguf:q8", 1);
}

#[test]
fn zarr_2() {
    check("2.zarr:plain", 1);
    // Each chunk is an object of its own.
    check("2.zarr:compressed", 4);
}

#[test]
fn zarr_3() {
    check("3.zarr:inner/compressed", 4);
    // The index, and then all the chunks.
    check("3.zarr:sharded", 2);
    check("3.zarr:sharded-plain", 2);
}

#[test]
fn zarr_in_a_zip_archive() {
    check("stored.zarr.zip", 1);
    check("deflated.zarr.zip", 1);
}

#[test]
fn netcdf_3() {
    check("3.nc:a", 1);
    check("3.nc:packed", 1);
}

#[test]
fn netcdf_4() {
    check("4.nc:a", 1);
    // Packed numbers are decoded a chunk at a time, and each row is a chunk.
    check("4.nc:packed", 4);
}

#[test]
fn hdf5() {
    check("old.h5:contiguous", 1);
    check("old.h5:inner/gzip", 1);
    check("new.h5:chunked", 1);
}

#[test]
fn hdf5_that_refers_to_other_files() {
    check("indirect.h5:linked", 1);
    // One for each of its sources.
    check("indirect.h5:virtual", 2);
    check("indirect.h5:soft", 2);
}

#[test]
fn absent_chunks_are_zeros_and_take_no_call() {
    let stored = Region::whole(&[3, 200]);
    let absent = Region::new(&[0, 200], &[4, 344]);
    for array in ["3.zarr:sparse", "new.h5:sparse"] {
        for samples in Samples::both() {
            let source = samples.open(array).source;
            assert_eq!(read(&*source, &stored), values(&stored));
            assert_eq!(read(&*source, &absent), vec![0.0; absent.len()]);
            assert!(source.is_zero(&absent) && !source.is_zero(&stored), "{array}");
        }
    }
    let (samples, memory) = Samples::in_memory();
    let source = samples.open("3.zarr:sparse").source;
    let before = memory.read_calls();
    read(&*source, &absent);
    assert_eq!(memory.read_calls(), before);
}

#[test]
fn both_stores_list_the_same() {
    for (file, format, names) in [
        ("plain.npy", "npy", &[""][..]),
        ("stored.npz", "npz", &["a"]),
        ("model/1.safetensors", "safetensors", &["a"]),
        ("model/model.safetensors.index.json", "safetensors index", &["a"]),
        ("model.gguf", "GGUF", &["plain", "q8"]),
        ("2.zarr", "Zarr", &["/compressed", "/plain"]),
        ("3.zarr", "Zarr", &["/inner/compressed", "/sharded", "/sharded-plain", "/sparse"]),
        ("stored.zarr.zip", "Zarr", &[""]),
        ("3.nc", "netCDF-3", &["/a", "/packed"]),
        ("4.nc", "HDF5", &["/a", "/packed"]),
        ("old.h5", "HDF5", &["/contiguous", "/inner/gzip"]),
    ] {
        let [on_disk, in_memory] = Samples::both()
            .map(|samples| list_in(&samples.folder, &samples.location(file)).unwrap());
        for entries in [&on_disk, &in_memory] {
            let found = entries.iter().map(|entry| entry.location.name().unwrap_or_default());
            assert_eq!(Vec::from_iter(found), names, "{file}");
            assert!(entries.iter().all(|entry| entry.format == format), "{file}");
        }
        for (on_disk, in_memory) in on_disk.iter().zip(&in_memory) {
            assert_eq!(on_disk.info.as_ref().unwrap(), in_memory.info.as_ref().unwrap());
        }
    }
}

#[test]
fn what_is_missing_is_not_found() {
    for samples in Samples::both() {
        for array in ["none.npy", "none.zarr", "3.zarr:none", "old.h5:none", "model.gguf:none"] {
            let error = open_in(&samples.folder, &samples.location(array), false).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::NotFound, "{array}: {error}");
        }
    }
}

#[test]
fn an_object_that_is_put_again_has_changed() {
    for (array, object) in [
        ("plain.npy", "plain.npy"),
        ("3.zarr:sharded", "3.zarr/sharded/c/0/0"),
        ("indirect.h5:virtual", "old.h5"),
    ] {
        let (samples, memory) = Samples::in_memory();
        let origins = samples.open(array).origins;
        let has_changed = || origins.iter().any(|origin| origin.has_changed(true).unwrap());
        memory.put(&samples.root.join("unrelated"), b"").unwrap();
        assert!(!has_changed(), "{array}");
        memory.put(&samples.root.join(object), b"").unwrap();
        assert!(has_changed(), "{array}");
    }
}

/// The other tests rely on this, to show that each reader names its ranges before it fetches them.
#[test]
fn memory_refuses_bytes_that_the_call_did_not_name() {
    let (samples, memory) = Samples::in_memory();
    let object = memory.open(&samples.root.join("plain.npy")).unwrap();
    let ranges = Ranges { list: &|name| name(0..4), are_scattered: false };
    object.read_ranges(ranges, &mut |fetch| fetch(1, &mut [0; 3])).unwrap();
    let error = object.read_ranges(ranges, &mut |fetch| fetch(1, &mut [0; 4])).unwrap_err();
    assert!(error.to_string().contains("were not asked for"), "{error}");
}
