//! Which jobs an output holds the results of, so that a finished one is not done again.
//!
//! Receipts lie in an extended attribute, which is renamed into place with the result in one step.
//! Where there are none, those that matter go into a hidden file before the rename. Each names the
//! content that it is about, so it is void once another program has written there.

use std::path::Path;

use einstream_tensor::{Error, ErrorKind, Result};

use crate::claim::{Site, open_hidden};
use crate::os;
use crate::stamp::content_stamp;

const ATTRIBUTE: &str = "user.einstream.receipts";
const FILE: &str = "receipts";

/// As many as fit an attribute on every file system.
const MAX_RECEIPTS: usize = 48;

/// A job that is finished.
#[derive(Clone, Copy, Debug)]
pub struct Receipt {
    /// A hash of the job and its inputs.
    pub job: u64,
    /// A hash of the array's name; zero if the receipt ends with any change to the file.
    pub array: u64,
}

/// The content's stamp, the job and the array.
type Row = [u64; 3];

impl Site {
    fn receipts(&self) -> Vec<Row> {
        let bytes = os::attribute(&self.place, ATTRIBUTE);
        let bytes = bytes.or_else(|| std::fs::read(self.hidden(FILE)).ok()).unwrap_or_default();
        let mut rows: Vec<Row> =
            bytes.chunks_exact(size_of::<Row>()).map(bytemuck::pod_read_unaligned).collect();
        if !rows.is_empty() {
            let stamp = content_stamp(&self.place);
            rows.retain(|row| row[0] == stamp);
        }
        rows
    }

    /// Whether the output holds the result of `job`.
    pub fn has_receipt(&self, job: u64) -> bool {
        self.receipts().iter().any(|row| row[1] == job)
    }

    /// Forgets that the output holds the result of `job`.
    pub fn revoke(&self, job: u64) -> Result<()> {
        let mut rows = self.receipts();
        let before = rows.len();
        rows.retain(|row| row[1] != job);
        if rows.len() == before
            || os::set_attribute(&self.place, ATTRIBUTE, bytemuck::cast_slice(&rows))
        {
            return Ok(());
        }
        self.write_receipts(&rows)
    }

    /// Gives the whole result at `aside` its receipt, and those of the present output but for the
    /// array `replaced`. A receipt is vital if doing the job again would give another result.
    pub fn issue(
        &self,
        aside: &Path,
        receipt: Option<Receipt>,
        replaced: Option<u64>,
        is_vital: bool,
    ) -> Result<()> {
        let (old, stamp) = (self.receipts(), content_stamp(aside));
        let kept = old.iter().filter(|row| row[2] != 0 && Some(row[2]) != replaced);
        let own = receipt.map(|receipt| [stamp, receipt.job, receipt.array]);
        let rows = own.into_iter().chain(kept.map(|row| [stamp, row[1], row[2]]));
        let rows: Vec<Row> = rows.take(MAX_RECEIPTS).collect();
        if rows.is_empty()
            || os::set_attribute(aside, ATTRIBUTE, bytemuck::cast_slice(&rows))
            || !(is_vital || self.hidden(FILE).exists())
        {
            return Ok(());
        }
        // The old receipts stay, for a run that is killed before the rename.
        self.write_receipts(&[old, rows].concat())
    }

    /// Makes `rows` the content of the hidden file.
    fn write_receipts(&self, rows: &[Row]) -> Result<()> {
        let path = self.hidden(FILE);
        let write = || {
            let file = open_hidden(&path)?;
            os::write_all_at(&file, bytemuck::cast_slice(rows), 0)?;
            file.set_len(size_of_val(rows) as u64)?;
            file.sync_all()
        };
        write().map_err(|cause| Error::io(ErrorKind::Io, "write", &path, &cause))
    }
}
