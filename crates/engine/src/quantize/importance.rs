//! llama.cpp's importance matrices: for each tensor, the mean square of the input that meets each column.
//!
//! `llama-imatrix` writes a GGUF file with the tensors `NAME.in_sum2` and `NAME.counts`, which have a row for
//! each expert. Its older files are the number of entries, and then for each its name's length, its name, a
//! count of calls, a count of values and those values; all little-endian, of 32 bits.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use einstream_store::{Location, read_to_vec};
use einstream_tensor::{DType, Error, ErrorKind, Region, Result};

const SUMS_SUFFIX: &str = ".in_sum2";

/// Longer names mean that a file is something else.
const MAX_NAME_BYTES: usize = 1 << 10;

/// A file of importances. They are read one tensor at a time.
pub(super) struct Importances {
    path: PathBuf,
    /// By tensor: for the older format, where its values begin and how many there are.
    entries: HashMap<String, Option<(u64, usize)>>,
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

fn older_entries(mut file: BufReader<File>) -> io::Result<HashMap<String, Option<(u64, usize)>>> {
    let number = |file: &mut BufReader<File>| {
        let mut bytes = [0; 4];
        file.read_exact(&mut bytes).map(|()| u32::from_le_bytes(bytes) as usize)
    };
    let len = file.get_ref().metadata()?.len();
    let mut entries = HashMap::new();
    for _ in 0..number(&mut file)? {
        let name_bytes = number(&mut file)?;
        if !(1..=MAX_NAME_BYTES).contains(&name_bytes) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut name = vec![0; name_bytes];
        file.read_exact(&mut name)?;
        let _calls = number(&mut file)?;
        let count = number(&mut file)?;
        entries
            .insert(String::from_utf8_lossy(&name).into(), Some((file.stream_position()?, count)));
        if file.seek(io::SeekFrom::Current(4 * count as i64))? > len {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(entries)
}

impl Importances {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(|cause| {
            let is_missing = cause.kind() == io::ErrorKind::NotFound;
            Error::io(
                if is_missing { ErrorKind::NotFound } else { ErrorKind::Input },
                "read",
                path,
                &cause,
            )
        })?;
        let location = Location::from(path);
        let entries = if einstream_store::is_gguf(&location) {
            let names = einstream_store::names(&location)?.into_iter().flatten();
            names.filter_map(|name| Some((name.strip_suffix(SUMS_SUFFIX)?.into(), None))).collect()
        } else {
            older_entries(BufReader::new(file)).unwrap_or_default()
        };
        if entries.is_empty() {
            let path = path.display();
            return Err(Error::input(format!(
                "{path} is no importance matrix, or is damaged; llama-imatrix makes one"
            )));
        }
        Ok(Self { path: path.into(), entries })
    }

    /// Those of the tensor `name`, which has `shape`; or none if the file has none.
    pub fn of(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let Some(&entry) = self.entries.get(name) else { return Ok(Vec::new()) };
        let path = self.path.display();
        let columns = shape[shape.len() - 1];
        let experts: usize = shape[..shape.len() - 2].iter().product();
        let check_len = |len: usize| {
            if len == columns || len == columns * experts {
                return Ok(());
            }
            Err(Error::input(format!(
                "{path} has {len} importances for {name}, which has {columns} columns; it is for another model"
            )))
        };
        // A fit depends only on their ratios within a row, so the counts are not needed.
        let values = if let Some((start, len)) = entry {
            check_len(len)?;
            let mut bytes = vec![0; len * size_of::<f32>()];
            let read = File::open(&self.path).and_then(|mut file| {
                file.seek(io::SeekFrom::Start(start))?;
                file.read_exact(&mut bytes)
            });
            read.map_err(|cause| Error::io(ErrorKind::Input, "read", &self.path, &cause))?;
            floats(&bytes)
        } else {
            let location = Location::new(&self.path, Some(&format!("{name}{SUMS_SUFFIX}")));
            let sums = einstream_store::open(&location, false)?.source;
            let whole = Region::whole(&sums.info().shape);
            check_len(if sums.info().dtype == DType::F32 { whole.len() } else { 0 })?;
            floats(&read_to_vec(&*sums, &whole)?)
        };
        if values.iter().any(|value| !(value.is_finite() && *value >= 0.0)) {
            return Err(Error::input(format!(
                "{path} has importances for {name} that are negative or not finite"
            )));
        }
        Ok(values)
    }
}
