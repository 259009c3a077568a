//! The journal: which units of the result are written, with a checksum of each.
//!
//! Nothing here is synced. A run that resumes reads each unit back, and trusts only those that
//! match their checksums. A unit that takes long also has its partial sum saved now and then.
//!
//! ```text
//! journal:  | length of the header (8 bytes) | the caller's header | record | record | ...
//! sums:     | slot 0: a tile of the result | slot 1: another |
//! ```

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use einstream_store::{Claim, Sink, open_hidden};
use einstream_tensor::{Error, ErrorKind, Region, Result, View};

/// The header's length is a `u64`.
const LENGTH_BYTES: usize = 8;

/// Keeps a damaged length from asking for all memory.
const MAX_HEADER_BYTES: u64 = 64 << 20;

/// Partial sums are saved no faster than this, a hundredth of what a disk takes.
const SUM_BYTES_PER_SECOND: f64 = 1e7;

/// Less work than this is not worth saving.
const MIN_SUM_INTERVAL: Duration = Duration::from_millis(250);

/// A unit that is written, or whose partial sum is saved.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Record {
    /// The unit's number.
    pub unit: u64,
    /// The turns of the unit's sum that are done; zero for a whole unit.
    pub turns: u64,
    /// Of the unit's elements, or of its saved sum.
    pub checksum: u32,
    /// Of the fields above, which shows a record that was cut short.
    record_checksum: u32,
}

const RECORD_BYTES: u64 = size_of::<Record>() as u64;

impl Record {
    fn new(unit: u64, turns: u64, checksum: u32) -> Self {
        let unsealed = Self { unit, turns, checksum, record_checksum: 0 };
        Self { record_checksum: crc32c::crc32c(bytemuck::bytes_of(&unsealed)), ..unsealed }
    }

    fn is_intact(&self) -> bool {
        Self::new(self.unit, self.turns, self.checksum).record_checksum == self.record_checksum
    }
}

/// What the part number `index` of a unit, which is `region` of `sink`, adds to the unit's checksum.
///
/// The parts' shares are added, so threads may finish them in any order. Each is multiplied by an odd
/// number of its own, which loses no bit and tells two parts that are swapped apart.
pub fn part_checksum(index: usize, sink: &dyn Sink, region: &Region, part: &View<'_>) -> u32 {
    let mut sum = 0;
    sink.for_each_stored(region, part, &mut |stored| {
        stored.layout.for_each_run(&stored.layout, |at, _, len| {
            sum = crc32c::crc32c_append(sum, &stored.bytes[at..at + len]);
        });
    });
    sum.wrapping_mul(2 * index as u32 + 1)
}

struct State {
    /// How many records the file has.
    records: u64,
    /// Partial sums go into two slots in turn, so that a kill spoils only the newer.
    sums_saved: u64,
    last_saved: Instant,
}

/// The journal of a claimed output.
pub struct Journal<'a> {
    file: &'a File,
    path: PathBuf,
    /// `None` where partial sums are not saved.
    sums_path: Option<PathBuf>,
    /// Where in the file the records begin.
    records_start: u64,
    state: Mutex<State>,
}

impl<'a> Journal<'a> {
    /// The header of the journal in `file`, if it has one.
    pub fn header_in(mut file: impl Read) -> Option<Vec<u8>> {
        let mut length = [0; LENGTH_BYTES];
        file.read_exact(&mut length).ok()?;
        let mut header = vec![0; u64::from_le_bytes(length).min(MAX_HEADER_BYTES) as usize];
        file.read_exact(&mut header).ok()?;
        Some(header)
    }

    /// Starts the journal with `header`, or goes on with one that has it.
    pub fn open(claim: &'a Claim, header: &[u8]) -> Result<Self> {
        let file = claim.journal();
        let path = claim.site().journal();
        let records_start = (LENGTH_BYTES + header.len()) as u64;
        let file_bytes = write_header(file, header).map_err(|cause| failed(&path, &cause))?;
        let records = (file_bytes - records_start) / RECORD_BYTES;
        let state = Mutex::new(State { records, sums_saved: 0, last_saved: Instant::now() });
        Ok(Self { file, path, sums_path: claim.site().sums(), records_start, state })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether a later run would find nothing to reuse.
    pub fn is_empty(&self) -> bool {
        self.state().records == 0
    }

    fn append(&self, record: Record) -> Result<()> {
        let mut state = self.state();
        let mut file = self.file;
        file.seek(SeekFrom::Start(self.records_start + state.records * RECORD_BYTES))
            .and_then(|_| file.write_all(bytemuck::bytes_of(&record)))
            .map_err(|cause| failed(&self.path, &cause))?;
        state.records += 1;
        state.last_saved = Instant::now();
        Ok(())
    }

    /// Calls `visit` with each whole unit of earlier runs. Returns their last partial sum.
    pub(crate) fn replay(
        &self,
        mut visit: impl FnMut(Record) -> Result<()>,
    ) -> Result<Option<Record>> {
        let mut stream = BufReader::new(self.file);
        let first_record = SeekFrom::Start(self.records_start);
        stream.seek(first_record).map_err(|cause| failed(&self.path, &cause))?;
        let mut last_partial = None;
        let mut record = Record::default();
        while stream.read_exact(bytemuck::bytes_of_mut(&mut record)).is_ok() {
            if !record.is_intact() {
                continue;
            }
            if record.turns == 0 {
                visit(record)?;
            } else {
                last_partial = Some(record);
                self.state().sums_saved += 1;
            }
        }
        Ok(last_partial)
    }

    /// Notes that a unit is written.
    pub(crate) fn record_unit(&self, unit: usize, checksum: u32) -> Result<()> {
        self.append(Record::new(unit as u64, 0, checksum))
    }

    /// Whether enough work is at stake to save a partial sum of `bytes`.
    pub(crate) fn is_sum_due(&self, bytes: usize) -> bool {
        let interval = Duration::from_secs_f64(bytes as f64 / SUM_BYTES_PER_SECOND);
        self.sums_path.is_some()
            && self.state().last_saved.elapsed() >= interval.max(MIN_SUM_INTERVAL)
    }

    /// The file of sums, at the slot for the sum `number`. Each sum has `bytes`.
    fn open_slot(&self, number: u64, bytes: usize) -> io::Result<File> {
        let mut file = open_hidden(self.sums_path.as_deref().ok_or(io::ErrorKind::Unsupported)?)?;
        file.seek(SeekFrom::Start(number % 2 * bytes as u64))?;
        Ok(file)
    }

    /// Saves the `buffer` of a unit after `turns` of its sum. If that fails, the run goes on.
    pub(crate) fn save_sum(&self, unit: usize, turns: usize, buffer: &[u8]) {
        let number = self.state().sums_saved;
        let record = Record::new(unit as u64, turns as u64, crc32c::crc32c(buffer));
        let saved =
            self.open_slot(number, buffer.len()).and_then(|mut file| file.write_all(buffer));
        let is_recorded = saved.is_ok() && self.append(record).is_ok();
        let mut state = self.state();
        if is_recorded {
            state.sums_saved += 1;
        }
        state.last_saved = Instant::now();
    }

    /// Reads the last partial sum, which `record` describes. Returns whether it is intact.
    pub(crate) fn load_sum(&self, record: &Record, buffer: &mut [u8]) -> bool {
        // Of two slots, the last that was used is also the one after the next.
        let file = self.open_slot(self.state().sums_saved + 1, buffer.len());
        file.and_then(|mut file| file.read_exact(buffer)).is_ok()
            && crc32c::crc32c(buffer) == record.checksum
    }
}

/// Writes `header` at the start of `file`, and returns the file's length.
fn write_header(mut file: &File, header: &[u8]) -> io::Result<u64> {
    file.rewind()?;
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header].concat())?;
    Ok(file.metadata()?.len())
}

fn failed(path: &Path, cause: &io::Error) -> Error {
    Error::io(ErrorKind::Io, "write", path, cause)
}
