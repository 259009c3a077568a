//! Arrays that do not keep their files open, for a data set of more files than a process may hold.
//!
//! Such an array knows its description and the version of its files. Only the few that were read last are open, on
//! a *shelf* that the process shares. Any other is opened again when it is read, and must then be that version.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use einstream_tensor::{ArrayInfo, Error, Region, Result, ViewMut};

use crate::{Input, Location, Origin, Source, changed_error};

/// The most arrays that are open at once, besides those that are being read.
const MAX_OPEN: usize = 16;

/// Each open array with its number, the one that was read last at the back.
type Shelf = VecDeque<(u64, Arc<dyn Source>)>;

fn shelf() -> MutexGuard<'static, Shelf> {
    static SHELF: Mutex<Shelf> = Mutex::new(VecDeque::new());
    SHELF.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Like [`open`](crate::open), but the array holds no file open for long. A quantized one stays as it is.
pub fn open_shelved(location: &Location, is_raw: bool) -> Result<Input> {
    static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
    let mut input = crate::open(location, is_raw)?;
    // An array on a server holds no file, and would take requests to open again.
    if input.source.quantized().is_some() || location.is_remote() {
        return Ok(input);
    }
    let shelved = Shelved {
        number: NEXT_NUMBER.fetch_add(1, Relaxed),
        location: input.location.absolute(),
        is_raw,
        stamps: input.origins.iter().map(Origin::stamp).collect(),
        // Strides are of no use without the open file.
        info: ArrayInfo { layout: None, ..input.source.info().clone() },
        is_slow_to_start: input.source.is_slow_to_start(),
    };
    shelved.put_on_shelf(input.source.into());
    input.origins.iter_mut().for_each(Origin::close);
    Ok(Input { source: Box::new(shelved), ..input })
}

struct Shelved {
    number: u64,
    location: Location,
    is_raw: bool,
    stamps: Vec<u64>,
    info: ArrayInfo,
    is_slow_to_start: bool,
}

impl Shelved {
    fn put_on_shelf(&self, source: Arc<dyn Source>) {
        let mut shelf = shelf();
        shelf.retain(|(number, _)| *number != self.number);
        shelf.push_back((self.number, source));
        if shelf.len() > MAX_OPEN {
            shelf.pop_front();
        }
    }

    fn opened(&self) -> Result<Arc<dyn Source>> {
        let known = shelf()
            .iter()
            .find(|(number, _)| *number == self.number)
            .map(|(_, source)| Arc::clone(source));
        let source = known.map_or_else(|| self.open_again(), Ok::<_, Error>)?;
        self.put_on_shelf(Arc::clone(&source));
        Ok(source)
    }

    fn open_again(&self) -> Result<Arc<dyn Source>> {
        let input = crate::open(&self.location, self.is_raw)?;
        let is_same = input.origins.iter().map(Origin::stamp).eq(self.stamps.iter().copied())
            && ArrayInfo { layout: None, ..input.source.info().clone() } == self.info;
        if is_same { Ok(input.source.into()) } else { Err(changed_error(&self.location.path)) }
    }
}

impl Source for Shelved {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn is_slow_to_start(&self) -> bool {
        self.is_slow_to_start
    }

    /// If the file cannot be opened, the read that follows says why.
    fn is_zero(&self, region: &Region) -> bool {
        self.info.is_sparse() && self.opened().is_ok_and(|source| source.is_zero(region))
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.opened()?.read(region, into, workspace)
    }
}

impl Drop for Shelved {
    fn drop(&mut self) {
        shelf().retain(|(number, _)| *number != self.number);
    }
}
