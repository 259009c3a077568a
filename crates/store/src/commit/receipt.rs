//! Which jobs an output holds the results of, so that a finished one is not done again.
//!
//! Receipts lie in an extended attribute, which is renamed into place with the result in one step.
//! Where there are none, as in a bucket, or too many for one, those that matter go into a hidden file before the
//! rename. Each names the content that it is about, so it is void once another program has written
//! there.

use std::io::Write;

use einstream_tensor::{Error, ErrorKind, Result};

use crate::Built;
use crate::bytes::fingerprint;
use crate::bytes::local::{content_stamp, os};
use crate::commit::{Site, open_hidden};

const ATTRIBUTE: &str = "user.einstream.receipts";
const FILE: &str = "receipts";
const DRAFT: &str = "receipts-draft";

/// As many as fit an attribute on every file system.
const ATTRIBUTE_ROWS: usize = 48;

/// In place of an array: the receipt ends with any change to the file.
const WHOLE_FILE: u64 = 0;
/// In place of an array: the receipts are in the hidden file, with this row's job as their content.
const ELSEWHERE: u64 = 2;
/// Set in the array of a cumulative job's row.
const CUMULATIVE: u64 = 1;

/// What a job's result depends on in the output's own file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Dependence {
    /// Nothing.
    None,
    /// Other arrays.
    Neighbours,
    /// The array that it writes. Such a job is cumulative: doing it twice gives another result.
    Itself,
}

/// A job that is finished.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    /// A hash of the job and its inputs.
    pub job: u64,
    /// A hash of the name of the array that it wrote.
    pub array: u64,
    /// What it read of the output's file.
    pub dependence: Dependence,
}

/// A receipt in two numbers.
#[derive(Clone, Copy, PartialEq)]
struct Row {
    job: u64,
    /// The hash of the array's name with [`CUMULATIVE`] as its last bit, or [`WHOLE_FILE`], or
    /// [`ELSEWHERE`].
    array: u64,
}

/// A row as it is stored.
#[derive(Clone, Copy, Hash, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
struct Stored([u64; 3]);

impl Stored {
    fn new(content: u64, row: Row) -> Self {
        Self([content, row.job, row.array])
    }

    /// The stamp of the content that the row is about.
    fn content(self) -> u64 {
        self.0[0]
    }

    fn row(self) -> Row {
        Row { job: self.0[1], array: self.0[2] }
    }
}

/// The receipts of an output.
pub struct Receipts {
    /// The newest first.
    rows: Vec<Row>,
    /// The same as they are in the hidden file, if they are there.
    filed: Vec<Stored>,
    is_lost: bool,
}

impl Receipt {
    fn row(self) -> Row {
        let array = match self.dependence {
            Dependence::None => self.array & !CUMULATIVE,
            Dependence::Neighbours => WHOLE_FILE,
            Dependence::Itself => self.array | CUMULATIVE,
        };
        Row { job: self.job, array }
    }
}

impl Row {
    fn is_about(self, array: u64) -> bool {
        self.array | CUMULATIVE == array | CUMULATIVE
    }

    fn is_cumulative(self) -> bool {
        self.array & CUMULATIVE != 0
    }
}

impl Receipts {
    /// Whether the output holds the result that `receipt` is for.
    pub fn has(&self, receipt: Receipt) -> bool {
        self.rows.contains(&receipt.row())
    }

    /// Whether there are none, and never were.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty() && !self.is_lost
    }

    /// Whether there were more, in a hidden file that is gone.
    pub fn is_lost(&self) -> bool {
        self.is_lost
    }

    /// A hash of the jobs that have made `array` what it is.
    pub fn history(&self, array: u64) -> u64 {
        self.hash_of(|row| row.is_about(array))
    }

    /// The same for all the other arrays together.
    pub fn history_besides(&self, array: u64) -> u64 {
        self.hash_of(|row| row.array != WHOLE_FILE && !row.is_about(array))
    }

    fn hash_of(&self, counts: impl Fn(&&Row) -> bool) -> u64 {
        fingerprint(&Vec::from_iter(self.rows.iter().filter(counts).map(|row| row.job)))
    }
}

/// The rows in `bytes` that are about the content with this stamp.
fn about(content: u64, bytes: &[u8]) -> Vec<Stored> {
    let all = bytes.chunks_exact(size_of::<Stored>()).map(bytemuck::pod_read_unaligned::<Stored>);
    all.filter(|stored| stored.content() == content).collect()
}

fn stored(content: u64, rows: &[Row]) -> Vec<Stored> {
    rows.iter().map(|&row| Stored::new(content, row)).collect()
}

impl Site {
    /// The output's receipts.
    pub fn receipts(&self) -> Result<Receipts> {
        if let Some(site) = self.in_bucket() {
            let filed = match site.bucket.get(&self.hidden(FILE))? {
                Some((bytes, _)) => about(self.content_stamp()?, &bytes),
                None => Vec::new(),
            };
            let rows = filed.iter().map(|stored| stored.row()).collect();
            return Ok(Receipts { rows, filed, is_lost: false });
        }
        let file = || std::fs::read(self.hidden(FILE)).unwrap_or_default();
        let attribute = os::attribute(&self.place, ATTRIBUTE);
        let mut is_filed = attribute.is_none();
        let bytes = attribute.unwrap_or_else(file);
        let mut found =
            if bytes.is_empty() { vec![] } else { about(content_stamp(&self.place), &bytes) };
        let mut is_lost = false;
        if let [pointer] = found[..]
            && pointer.row().array == ELSEWHERE
        {
            found = about(pointer.row().job, &file());
            is_filed = true;
            is_lost = found.is_empty();
        }
        let rows = found.iter().map(|stored| stored.row()).collect();
        Ok(Receipts { rows, filed: if is_filed { found } else { Vec::new() }, is_lost })
    }

    /// Forgets that the output holds the result that `receipt` is for.
    pub fn revoke(&self, receipt: Receipt) -> Result<()> {
        let mut receipts = self.receipts()?;
        if !receipts.has(receipt) {
            return Ok(());
        }
        receipts.rows.retain(|&row| row != receipt.row());
        let present = match self.in_bucket() {
            Some(_) => Built::Stamped(self.content_stamp()?),
            None => Built::At(&self.place),
        };
        self.attach(present, &receipts.rows, &[], true)
    }

    /// Gives the result that is `built` its receipt, and those of the present output that still hold.
    /// A receipt is vital if it is worth a hidden file.
    pub fn issue(&self, built: Built<'_>, receipt: Receipt, is_vital: bool) -> Result<()> {
        let old = self.receipts()?;
        let mut rows = vec![receipt.row()];
        if receipt.dependence == Dependence::Neighbours {
            // For the array's history, which outlasts the receipt.
            rows.push(Row { job: fingerprint(&receipt.job), array: receipt.array & !CUMULATIVE });
        }
        // What was added to an array is still in it after the next addition; what it was set to is not.
        let holds = |row: &&Row| match row.array {
            WHOLE_FILE => false,
            _ if row.is_about(receipt.array) => {
                row.is_cumulative() && receipt.row().is_cumulative()
            }
            _ => true,
        };
        rows.extend(old.rows.iter().filter(holds));
        // To forget any other job only costs doing it again.
        let has_cumulative = rows.iter().any(|row| row.is_cumulative());
        if !has_cumulative {
            rows.truncate(ATTRIBUTE_ROWS);
        }
        self.attach(built, &rows, &old.filed, is_vital || has_cumulative)
    }

    /// Makes `rows` the receipts of what is `built`. The `earlier` ones stay in the hidden file,
    /// for a run that is killed before its rename.
    fn attach(
        &self,
        built: Built<'_>,
        rows: &[Row],
        earlier: &[Stored],
        is_vital: bool,
    ) -> Result<()> {
        let path = match built {
            Built::At(path) => path,
            Built::Stamped(content) => {
                return self.write_file(&[earlier, &stored(content, rows)].concat());
            }
        };
        let content = content_stamp(path);
        let set = |rows: &[Row]| {
            os::set_attribute(path, ATTRIBUTE, bytemuck::cast_slice(&stored(content, rows)))
        };
        let pointer = Row { job: fingerprint(&stored(content, rows)), array: ELSEWHERE };
        if rows.len() <= ATTRIBUTE_ROWS && set(rows) {
            if earlier.is_empty() {
                _ = std::fs::remove_file(self.hidden(FILE));
            }
            Ok(())
        } else if set(&[pointer]) {
            self.write_file(&[earlier, &stored(pointer.job, rows)].concat())
        } else if is_vital || self.hidden(FILE).exists() {
            self.write_file(&[earlier, &stored(content, rows)].concat())
        } else {
            Ok(())
        }
    }

    fn write_file(&self, rows: &[Stored]) -> Result<()> {
        let path = self.hidden(FILE);
        if let Some(site) = self.in_bucket() {
            return site.bucket.replace(&path, bytemuck::cast_slice(rows));
        }
        let draft = self.hidden(DRAFT);
        let write = || {
            let mut file = open_hidden(&draft)?;
            file.set_len(0)?;
            file.write_all(bytemuck::cast_slice(rows))?;
            file.sync_all()?;
            drop(file);
            std::fs::rename(&draft, &path)
        };
        write().map_err(|cause| Error::io(ErrorKind::Io, "write", &path, &cause))
    }
}
