//! The journal: which units of the result are written, with a checksum of each.
//!
//! Nothing here is synced. A run that resumes reads each unit back, and trusts only those that
//! match their checksums. A unit that takes long also has its partial sum saved now and then.
//!
//! The file holds the length of the caller's header as 8 bytes, the header, and then [`Record`]s.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use einstream_store::{Claim, open_hidden};
use einstream_tensor::{Error, ErrorKind, Result, View};

const MAX_HEADER_BYTES: u64 = 64 << 20;

/// Partial sums are saved no faster than this, a hundredth of what a disk takes.
const SUM_BYTES_PER_SECOND: f64 = 1e7;
const MIN_SUM_INTERVAL: Duration = Duration::from_millis(250);

/// A unit that is written, or whose partial sum is saved.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Record {
    pub unit: u64,
    /// The turns of the unit's sum that are done; zero for a whole unit.
    pub turns: u64,
    pub checksum: u32,
    /// Of the fields above.
    own_checksum: u32,
}

impl Record {
    fn new(unit: u64, turns: u64, checksum: u32) -> Self {
        let open = Self { unit, turns, checksum, own_checksum: 0 };
        Self { own_checksum: crc32c::crc32c(bytemuck::bytes_of(&open)), ..open }
    }

    fn is_intact(&self) -> bool {
        Self::new(self.unit, self.turns, self.checksum).own_checksum == self.own_checksum
    }
}

/// The share of a unit's checksum that its part number `index` has. The shares are added.
pub fn checksum(index: usize, part: &View<'_>) -> u32 {
    let mut sum = 0;
    part.layout.for_each_run(&part.layout, |at, _, len| {
        sum = crc32c::crc32c_append(sum, &part.bytes[at..at + len]);
    });
    sum.wrapping_mul(2 * index as u32 + 1)
}

struct State {
    records: u64,
    /// Partial sums go into two slots in turn, so that a kill spoils only the newer.
    sums_saved: u64,
    last_saved: Instant,
}

/// The journal of a claimed output.
pub struct Journal<'a> {
    file: &'a File,
    path: PathBuf,
    sums: PathBuf,
    /// Where the records begin.
    start: u64,
    state: Mutex<State>,
}

impl<'a> Journal<'a> {
    /// The header of the journal at `path`, if there is one.
    pub fn header_at(path: &Path) -> Option<Vec<u8>> {
        let (mut file, mut len) = (File::open(path).ok()?, [0; 8]);
        file.read_exact(&mut len).ok()?;
        let mut header = vec![0; u64::from_le_bytes(len).min(MAX_HEADER_BYTES) as usize];
        file.read_exact(&mut header).ok().map(|()| header)
    }

    /// Starts the journal with `header`, or goes on with one that has it.
    pub fn open(claim: &'a Claim, header: &[u8]) -> Result<Self> {
        let (mut file, path) = (claim.journal(), claim.site().journal());
        let start = 8 + header.len() as u64;
        let mut begin = || {
            file.rewind()?;
            file.write_all(&[&(header.len() as u64).to_le_bytes(), header].concat())?;
            Ok((file.metadata()?.len() - start) / size_of::<Record>() as u64)
        };
        let records = begin().map_err(|cause| failed(&path, &cause))?;
        let state = Mutex::new(State { records, sums_saved: 0, last_saved: Instant::now() });
        Ok(Self { file, path, sums: claim.site().sums(), start, state })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a later run would find nothing to reuse.
    pub fn is_empty(&self) -> bool {
        self.state().records == 0
    }

    fn append(&self, record: Record) -> Result<()> {
        let (mut state, mut file) = (self.state(), self.file);
        file.seek(SeekFrom::Start(self.start + state.records * size_of::<Record>() as u64))
            .and_then(|_| file.write_all(bytemuck::bytes_of(&record)))
            .map_err(|cause| failed(&self.path, &cause))?;
        (state.records, state.last_saved) = (state.records + 1, Instant::now());
        Ok(())
    }

    /// Calls `visit` with each whole unit of earlier runs. Returns their last partial sum.
    pub(crate) fn replay(
        &self,
        mut visit: impl FnMut(Record) -> Result<()>,
    ) -> Result<Option<Record>> {
        let (mut state, mut stream, mut partial) = (self.state(), BufReader::new(self.file), None);
        stream.seek(SeekFrom::Start(self.start)).map_err(|cause| failed(&self.path, &cause))?;
        let mut record = Record::default();
        while stream.read_exact(bytemuck::bytes_of_mut(&mut record)).is_ok() {
            match record.turns {
                _ if !record.is_intact() => {}
                0 => visit(record)?,
                _ => (partial, state.sums_saved) = (Some(record), state.sums_saved + 1),
            }
        }
        Ok(partial)
    }

    /// Notes that a unit is written.
    pub(crate) fn record(&self, unit: usize, checksum: u32) -> Result<()> {
        self.append(Record::new(unit as u64, 0, checksum))
    }

    /// Whether enough work is at stake to save a partial sum of `bytes`.
    pub(crate) fn is_sum_due(&self, bytes: usize) -> bool {
        let interval = Duration::from_secs_f64(bytes as f64 / SUM_BYTES_PER_SECOND);
        self.state().last_saved.elapsed() >= interval.max(MIN_SUM_INTERVAL)
    }

    fn slot(&self, number: u64, bytes: usize) -> io::Result<File> {
        let mut file = open_hidden(&self.sums)?;
        file.seek(SeekFrom::Start(number % 2 * bytes as u64)).map(|_| file)
    }

    /// Saves the `buffer` of a unit after `turns` of its sum. A run goes on without this.
    pub(crate) fn save_sum(&self, unit: usize, turns: usize, buffer: &[u8]) {
        let number = self.state().sums_saved;
        let record = Record::new(unit as u64, turns as u64, crc32c::crc32c(buffer));
        let saved = self.slot(number, buffer.len()).and_then(|mut file| file.write_all(buffer));
        let is_recorded = saved.is_ok() && self.append(record).is_ok();
        let mut state = self.state();
        (state.sums_saved, state.last_saved) = (number + u64::from(is_recorded), Instant::now());
    }

    /// Reads the last partial sum, which `record` describes. Returns whether it is intact.
    pub(crate) fn load_sum(&self, record: &Record, buffer: &mut [u8]) -> bool {
        let file = self.slot(self.state().sums_saved + 1, buffer.len());
        file.and_then(|mut file| file.read_exact(buffer)).is_ok()
            && crc32c::crc32c(buffer) == record.checksum
    }
}

fn failed(path: &Path, cause: &io::Error) -> Error {
    Error::io(ErrorKind::Io, "write", path, cause)
}
