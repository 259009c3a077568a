//! What a bucket remembers while metadata is read. See [`inquire`](crate::bytes::inquire).

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use einstream_tensor::{Error, Result};
use object_store::list::PaginatedListResult;

use super::failure::Answer;
use super::object::RemoteObject;
use crate::bytes::Refusals;

/// The answers about so many objects are remembered, and about as many folders.
const MAX_ANSWERS: usize = 1024;

#[derive(Default)]
pub struct Inquiry(Mutex<Memory>);

#[derive(Default)]
pub struct Memory {
    pub objects: HashMap<PathBuf, Answer<Arc<RemoteObject>>>,
    /// The first page of each folder's listing.
    pub pages: HashMap<PathBuf, Answer<Arc<PaginatedListResult>>>,
    /// The first request that failed for good. No later one is made.
    error: Option<Error>,
    /// The last that was refused. Formats ask for the files that they need after those that they merely try.
    refusal: Option<Error>,
}

impl Inquiry {
    pub fn memory(&self) -> MutexGuard<'_, Memory> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note_error(&self, error: &Error) {
        self.memory().error.get_or_insert_with(|| error.clone());
    }

    pub fn note_refusal(&self, error: &Error) {
        self.memory().refusal = Some(error.clone());
    }

    /// The error that has ended it, if one has.
    pub fn check(&self) -> Result<()> {
        self.memory().error.clone().map_or(Ok(()), Err)
    }

    pub fn remember_object(&self, path: &Path, answer: Answer<Arc<RemoteObject>>) {
        let mut memory = self.memory();
        if memory.objects.len() >= MAX_ANSWERS {
            memory.forget_objects();
        }
        memory.objects.insert(path.into(), answer);
    }

    pub fn remember_page(&self, path: &Path, answer: Answer<Arc<PaginatedListResult>>) {
        let mut memory = self.memory();
        if memory.pages.len() >= MAX_ANSWERS {
            memory.pages.clear();
        }
        memory.pages.insert(path.into(), answer);
    }

    /// Forgets what a change to the object at `path` makes untrue.
    pub fn forget(&self, path: &Path) {
        let mut memory = self.memory();
        memory.objects.remove(path);
        memory.pages.retain(|folder, _| !path.starts_with(folder));
    }

    /// Ends an inquiry whose body `has_failed` or not, with the error that stands in for its outcome.
    pub fn end(&self, refusals: Refusals, has_failed: bool) -> Result<()> {
        self.memory().forget_objects();
        self.check()?;
        let refusal = self.memory().refusal.take();
        refusal.filter(|_| has_failed || refusals == Refusals::Fail).map_or(Ok(()), Err)
    }
}

impl Memory {
    fn forget_objects(&mut self) {
        for (_, answer) in self.objects.drain() {
            answer.iter().for_each(|object| object.settle());
        }
    }
}
