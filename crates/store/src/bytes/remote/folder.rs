//! A bucket, or a web server, as a [`Folder`] and a [`Bucket`].

use std::collections::VecDeque;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use einstream_tensor::{Error, ErrorKind, Link, Result};
use http::StatusCode;
use object_store::list::PaginatedListResult;
use object_store::multipart::PartId;
use object_store::path::Path as Key;
use object_store::{PutMode, UpdateVersion};

use super::client::Client;
use super::failure::{Answer, Failure};
use super::inquiry::Inquiry;
use super::object::{BLOCK_BYTES, Opening, RemoteObject};
use super::requests::{Multipart, stamp_of};
use super::tasks::Pending;
use crate::bytes::Expected;
use crate::bytes::bucket::StartChange;
use crate::bytes::window::{Body, Room, Window};
use crate::bytes::{
    Bucket, Caller, Change, Folder, Kind, Listed, Object, Origin, Portion, Refusals, RemoteWitness,
    SharedBucket, SharedObject, Tag, Upload, fingerprint,
};

/// No lease, journal or note is larger than this.
const MAX_SMALL_OBJECT_BYTES: u64 = 1 << 30;

/// What an object is first opened with.
const HEAD: Portion = Portion::Range(0..BLOCK_BYTES);

#[derive(Clone)]
pub struct RemoteFolder {
    client: Arc<Client>,
    /// The inquiries that are under way, the innermost last. Those within the first share its memory.
    inquiries: Arc<Mutex<Vec<Arc<Inquiry>>>>,
}

/// Requests that are in flight, the oldest first, each with its room in the caller's window.
struct InFlight<T> {
    window: Arc<Window>,
    requests: VecDeque<(T, Arc<Room>)>,
}

impl<T> InFlight<T> {
    fn new() -> Self {
        Self { window: Caller::current().window, requests: VecDeque::new() }
    }

    /// Has `start` start a request with `body`, once `finish` has waited for enough of the earlier ones.
    fn add(
        &mut self,
        body: Body,
        start: impl FnOnce() -> T,
        finish: &mut dyn FnMut(T) -> Result<()>,
    ) -> Result<()> {
        let room = loop {
            if let Some(room) = self.window.take(body, self.requests.is_empty()) {
                break room;
            }
            if let Some((oldest, room)) = self.requests.pop_front() {
                room.hurry();
                finish(oldest)?;
            }
        };
        self.requests.push_back((Caller::start_in(&room, start), room));
        Ok(())
    }

    fn finish_all(self, finish: &mut dyn FnMut(T) -> Result<()>) -> Result<()> {
        self.requests.into_iter().try_for_each(|(request, room)| {
            room.hurry();
            finish(request)
        })
    }
}

impl RemoteFolder {
    pub fn new(client: Arc<Client>) -> Self {
        Self { client, inquiries: Arc::default() }
    }

    fn inquiries(&self) -> MutexGuard<'_, Vec<Arc<Inquiry>>> {
        self.inquiries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The present inquiry, or else one that lasts only for a single question.
    fn inquiry(&self) -> Arc<Inquiry> {
        self.inquiries().last().cloned().unwrap_or_default()
    }

    fn key(&self, path: &Path) -> Result<Key> {
        self.client.key_of(path).ok_or_else(|| {
            let root = &self.client.settings.root;
            let message = format!("{} is not the name of an object in {root}", path.display());
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// The key of an object that is about to change.
    fn key_to_change(&self, path: &Path) -> Result<Key> {
        self.check_writable()?;
        self.inquiry().forget(path);
        self.key(path)
    }

    /// The most bytes that opening an object with `portion` may fetch.
    fn max_len_of(&self, portion: &Portion) -> u64 {
        // A web server may send nothing but whole files. The reader's workspace is as large as one.
        if matches!(portion, Portion::Whole(_)) && !self.client.is_cloud() {
            return u64::MAX;
        }
        Caller::current().window.request_bytes() as u64
    }

    fn body_of(&self, portion: &Portion) -> Body {
        Body::Download(Opening::len_of(portion, self.max_len_of(portion)) as usize)
    }

    fn start_opening(&self, path: PathBuf, key: Key, portion: &Portion) -> Expected {
        let client = Arc::clone(&self.client);
        let opening = Opening::start(&client, key, portion, self.max_len_of(portion));
        Box::new(move || match opening.wait(&client, &path, Weak::new()) {
            Ok(object) => Ok(Some(Arc::new(object))),
            Err(failure) if failure.is_absent() => Ok(None),
            Err(failure) => Err(failure.error("read", &path, &client.settings)),
        })
    }

    fn error(&self, failure: &Failure, action: &str, path: &Path) -> Error {
        failure.error(action, path, &self.client.settings)
    }

    /// The error for a failure to write. What is not found then is a bucket or a source, and no mere absence.
    fn write_error(&self, failure: &Failure, path: &Path) -> Error {
        let error = self.error(failure, "write", path);
        if failure.is_absent() {
            Error::of_kind(ErrorKind::Output, error.message().clone())
        } else {
            error
        }
    }

    /// The same as [`Self::error`], which the inquiry hears of too.
    fn noted(&self, failure: &Failure, action: &str, path: &Path) -> Error {
        let error = self.error(failure, action, path);
        if failure.is_refusal() {
            self.inquiry().note_refusal(&error);
        } else if !failure.is_absent() {
            self.inquiry().note_error(&error);
        }
        error
    }

    /// The first page of the entries of the folder at `path`.
    fn first_page(&self, path: &Path) -> Result<Answer<Arc<PaginatedListResult>>> {
        let inquiry = self.inquiry();
        let key = self.key(path)?;
        self.ask(&inquiry, &[], &[path.into()])?;
        let known = inquiry.memory().pages.get(path).cloned();
        Ok(known.unwrap_or_else(|| self.client.list(&key, false, None).wait().map(Arc::new)))
    }

    /// Has `inquiry` remember the answers for `objects` and `folders`, asking at once for all that it lacks.
    fn ask(&self, inquiry: &Arc<Inquiry>, objects: &[PathBuf], folders: &[PathBuf]) -> Result<()> {
        inquiry.check()?;
        let mut listings = Vec::new();
        for path in folders.iter().filter(|_| self.client.is_cloud()).take(Link::MAX_IN_FLIGHT / 2)
        {
            if let Some(key) =
                self.client.key_of(path).filter(|_| !inquiry.memory().pages.contains_key(path))
            {
                listings.push((path, self.client.list(&key, false, None)));
            }
        }
        // Only a failure for good ends the inquiry. Any other counts only if that answer is asked for.
        let heed = |failure: Option<&Failure>, action, path: &Path| match failure {
            Some(failure) if failure.may_pass() || matches!(failure, Failure::Stopped) => {
                Err(self.noted(failure, action, path))
            }
            _ => Ok(()),
        };
        for batch in objects.chunks(Link::MAX_IN_FLIGHT / 2) {
            let mut openings = Vec::new();
            for path in batch.iter().filter(|path| !inquiry.memory().objects.contains_key(*path)) {
                // The bucket itself is no object.
                if let Some(key) = self.client.key_of(path).filter(|key| !key.as_ref().is_empty()) {
                    openings.push((path, Opening::start(&self.client, key, &HEAD, BLOCK_BYTES)));
                }
            }
            for (path, opening) in openings {
                let answer = opening.wait(&self.client, path, Arc::downgrade(inquiry));
                heed(answer.as_ref().err(), "read", path)?;
                inquiry.remember_object(path, answer.map(Arc::new));
            }
        }
        for (path, pending) in listings {
            let answer = pending.wait();
            heed(answer.as_ref().err(), "list", path)?;
            inquiry.remember_page(path, answer.map(Arc::new));
        }
        Ok(())
    }

    fn open_object(&self, path: &Path) -> Result<Arc<RemoteObject>> {
        let inquiry = self.inquiry();
        let absent =
            |what: &str| Error::new(ErrorKind::NotFound, format!("{} is {what}", path.display()));
        let key = self.key(path)?;
        if key.as_ref().is_empty() {
            return Err(absent("a whole bucket or site; name a file in it"));
        }
        self.ask(&inquiry, &[path.into()], &[])?;
        let known = inquiry.memory().objects.get(path).cloned();
        let open = || {
            Opening::start(&self.client, key, &HEAD, BLOCK_BYTES).wait(
                &self.client,
                path,
                Weak::new(),
            )
        };
        match known.unwrap_or_else(|| open().map(Arc::new)) {
            // That is how a web server shows a folder.
            Ok(object) if object.is_web_page && !self.client.is_cloud() => Err(absent(
                "a web page, not a file of arrays; give the address that downloads the file",
            )),
            Ok(object) => Ok(object),
            Err(failure) => Err(self.noted(&failure, "read", path)),
        }
    }

    /// Calls `visit` with the objects at any depth below `path`. Gives false if there are over `limit`.
    fn pages_below(
        &self,
        path: &Path,
        visit: &mut dyn FnMut(Listed<'_>) -> Result<()>,
        limit: usize,
    ) -> Result<Answer<bool>> {
        let folder = self.key(path)?;
        let skipped_len = if folder.as_ref().is_empty() { 0 } else { folder.as_ref().len() + 1 };
        let mut count = 0;
        let mut pending = Some(self.client.list(&folder, true, None));
        while let Some(page) = pending.take() {
            let PaginatedListResult { result, page_token } = match page.wait() {
                Ok(page) => page,
                Err(failure) => return Ok(Err(failure)),
            };
            count += result.objects.len();
            if page_token.is_some() && count >= limit {
                return Ok(Ok(false));
            }
            pending = page_token.map(|token| self.client.list(&folder, true, Some(token)));
            for meta in &result.objects {
                // Some programs leave an empty object for the folder itself.
                if let Some(key) = meta.location.as_ref().get(skipped_len..) {
                    visit(Listed { key, len: meta.size, stamp: stamp_of(meta) })?;
                }
            }
        }
        Ok(Ok(true))
    }

    fn put_parts(&self, multipart: &Multipart, upload: &mut Upload<'_>) -> Result<()> {
        let path = upload.path;
        let mut ids = Vec::new();
        let mut finish = |pending: Pending<PartId>| {
            ids.push(pending.wait().map_err(|failure| self.write_error(&failure, path))?);
            Ok(())
        };
        let mut in_flight = InFlight::new();
        let mut bytes = 0;
        for (number, part) in (&mut *upload.parts).enumerate() {
            let part = part?;
            bytes += part.len();
            in_flight.add(
                Body::Upload(part.len()),
                || multipart.put_part(number, part),
                &mut finish,
            )?;
        }
        in_flight.finish_all(&mut finish)?;
        (upload.seal)()?;
        match multipart.complete(ids, bytes).wait() {
            // An earlier attempt may have succeeded, with only its answer lost.
            Err(failure) if !failure.is_absent() || self.mark(path)? != Some(upload.mark) => {
                Err(self.write_error(&failure, path))
            }
            _ => Ok(()),
        }
    }
}

/// Whether `failure`, of a listing, says that there can be none.
fn forbids_listing(failure: &Failure) -> bool {
    failure.is_refusal()
        || failure.has_status(StatusCode::METHOD_NOT_ALLOWED)
        || failure.has_status(StatusCode::NOT_IMPLEMENTED)
}

impl Folder for RemoteFolder {
    fn open(&self, path: &Path) -> Result<SharedObject> {
        Ok(self.open_object(path)?)
    }

    fn kind(&self, path: &Path) -> Option<Kind> {
        if self.has_object(path) {
            Some(Kind::Object)
        } else {
            self.has_folder(path).then_some(Kind::Folder)
        }
    }

    fn has_object(&self, path: &Path) -> bool {
        self.open_object(path).is_ok()
    }

    fn has_folder(&self, path: &Path) -> bool {
        let mut has_entry = false;
        // The error ends the listing at its first entry.
        _ = self.list(path, &mut |_, _| {
            has_entry = true;
            Err(Error::stopped())
        });
        has_entry
    }

    fn list(&self, path: &Path, visit: &mut dyn FnMut(&str, Kind) -> Result<()>) -> Result<()> {
        if !self.client.is_cloud() {
            return Err(Error::input(format!(
                "cannot list {}, which is on a web server",
                path.display()
            )));
        }
        let folder = self.key(path)?;
        let mut answer = self.first_page(path)?;
        loop {
            let page = answer.map_err(|failure| self.noted(&failure, "list", path))?;
            let objects = page.result.objects.iter().map(|meta| (&meta.location, Kind::Object));
            let folders = page.result.common_prefixes.iter().map(|key| (key, Kind::Folder));
            for (key, kind) in folders.chain(objects).filter(|(key, _)| **key != folder) {
                visit(key.filename().unwrap_or_default(), kind)?;
            }
            let Some(token) = page.page_token.clone() else { return Ok(()) };
            answer = self.client.list(&folder, false, Some(token)).wait().map(Arc::new);
        }
    }

    fn put(&self, path: &Path, bytes: &[u8]) -> io::Result<()> {
        self.replace(path, bytes).map_err(io::Error::other)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.remove_many(&[path.into()]).map_err(io::Error::other)
    }

    fn origin(&self, path: &Path) -> Origin {
        let bucket = self.clone();
        let folder = path.to_owned();
        let present_stamp = move || {
            let mut stamp = 0u64;
            bucket.walk(&folder, &mut |listed| {
                stamp = stamp.wrapping_add(fingerprint(&(listed.key, listed.stamp)));
                Ok(())
            })?;
            Ok(Some(stamp))
        };
        let stamp = present_stamp().inspect_err(|error| self.inquiry().note_error(error));
        RemoteWitness::origin(path, stamp.ok().flatten().unwrap_or_default(), present_stamp)
    }

    fn bucket(&self) -> Option<SharedBucket> {
        Some(Arc::new(self.clone()))
    }
}

impl Bucket for RemoteFolder {
    fn link(&self) -> Link {
        self.client.settings.link
    }

    fn check_writable(&self) -> Result<()> {
        if self.client.is_cloud() {
            return Ok(());
        }
        let root = &self.client.settings.root;
        Err(Error::request(format!(
            "{root} is a web server, which is only read; write to s3://, gs:// or az://"
        )))
    }

    fn begin_inquiry(&self) {
        let inquiry = self.inquiry();
        self.inquiries().push(inquiry);
    }

    fn end_inquiry(&self, refusals: Refusals, has_failed: bool) -> Result<()> {
        let mut inquiries = self.inquiries();
        match inquiries.pop() {
            Some(inquiry) if inquiries.is_empty() => inquiry.end(refusals, has_failed),
            _ => Ok(()),
        }
    }

    fn look_ahead(&self, objects: &[PathBuf], folders: &[PathBuf]) {
        let inquiry = self.inquiries().last().cloned();
        // The inquiry hears of any failure.
        _ = inquiry.map(|inquiry| self.ask(&inquiry, objects, folders));
    }

    fn can_list(&self, path: &Path) -> bool {
        self.client.is_cloud()
            && !self
                .first_page(path)
                .is_ok_and(|answer| answer.is_err_and(|failure| forbids_listing(&failure)))
    }

    fn inventory(
        &self,
        path: &Path,
        limit: usize,
        visit: &mut dyn FnMut(Listed<'_>) -> Result<()>,
    ) -> Result<bool> {
        if !self.client.is_cloud() {
            return Ok(false);
        }
        match self.pages_below(path, visit, limit)? {
            Err(failure) if forbids_listing(&failure) => Ok(false),
            answer => answer.map_err(|failure| self.error(&failure, "list", path)),
        }
    }

    fn walk(&self, path: &Path, visit: &mut dyn FnMut(Listed<'_>) -> Result<()>) -> Result<()> {
        self.check_writable()?;
        let answer = self.pages_below(path, visit, usize::MAX)?;
        answer.map(drop).map_err(|failure| self.error(&failure, "list", path))
    }

    fn open_many(
        &self,
        wanted: &mut dyn Iterator<Item = (PathBuf, Portion)>,
        visit: &mut dyn FnMut(Option<SharedObject>) -> Result<()>,
    ) -> Result<()> {
        let mut finish = |expected: Expected| visit(expected()?);
        let mut in_flight = InFlight::new();
        for (path, portion) in wanted {
            let key = self.key(&path)?;
            let start = || self.start_opening(path, key, &portion);
            in_flight.add(self.body_of(&portion), start, &mut finish)?;
        }
        in_flight.finish_all(&mut finish)
    }

    fn expect(&self, path: PathBuf, portion: &Portion) -> Option<Expected> {
        let key = self.key(&path).ok()?;
        let room = Caller::current().window.take(self.body_of(portion), false)?;
        let expected = Caller::start_in(&room, || self.start_opening(path, key, portion));
        Some(Box::new(move || {
            room.hurry();
            // The caller reads the object before it waits for another, so that is as if it had its room still.
            expected()
        }))
    }

    fn get(&self, path: &Path) -> Result<Option<(Vec<u8>, Tag)>> {
        match self.client.get(self.key(path)?, None, 0..MAX_SMALL_OBJECT_BYTES).wait() {
            Ok(fetched) => {
                let tag = fetched.tag();
                Ok(Some((fetched.bytes, tag)))
            }
            Err(failure) if failure.is_absent() => Ok(None),
            Err(failure) => Err(self.error(&failure, "read", path)),
        }
    }

    fn put_if(&self, path: &Path, bytes: &[u8], expected: Option<&Tag>) -> Result<Option<Tag>> {
        let mode = match expected.cloned() {
            Some(Tag { e_tag, version }) => PutMode::Update(UpdateVersion { e_tag, version }),
            None => PutMode::Create,
        };
        let failure = match self.client.put(self.key_to_change(path)?, bytes, mode, None).wait() {
            Ok(result) => {
                return Ok(Some(Tag { e_tag: result.e_tag, version: result.version }));
            }
            Err(failure) => failure,
        };
        let conflicts =
            [StatusCode::PRECONDITION_FAILED, StatusCode::CONFLICT, StatusCode::NOT_MODIFIED];
        let is_gone = expected.is_some() && failure.is_absent();
        if !is_gone && !conflicts.iter().any(|&status| failure.has_status(status)) {
            return Err(self.write_error(&failure, path));
        }
        // What is in the way may be this very put, from an attempt whose answer was lost.
        Ok(self.get(path)?.filter(|(found, _)| found == bytes).map(|(_, tag)| tag))
    }

    fn change_many(&self, produce: &mut dyn FnMut(StartChange<'_>) -> Result<()>) -> Result<()> {
        let mut finish = |(path, pending): (PathBuf, Pending<_>)| {
            pending.wait().map(drop).map_err(|failure| self.write_error(&failure, &path))
        };
        let mut in_flight = InFlight::new();
        produce(&mut |change| match change {
            Change::Put(path, bytes) => {
                let key = self.key_to_change(&path)?;
                let len = bytes.len();
                in_flight.add(
                    Body::Upload(len),
                    || (path, self.client.put(key, bytes, PutMode::Overwrite, None)),
                    &mut finish,
                )?;
                // What the window cannot hold is within the writer's workspace, which must be free for the next.
                if len > in_flight.window.request_bytes() {
                    std::mem::replace(&mut in_flight, InFlight::new()).finish_all(&mut finish)?;
                }
                Ok(())
            }
            Change::Copy(from, to) => {
                let from = self.key(&from)?;
                let key = self.key_to_change(&to)?;
                in_flight.add(Body::Upload(0), || (to, self.client.copy(from, key)), &mut finish)
            }
        })?;
        in_flight.finish_all(&mut finish)
    }

    fn remove_many(&self, paths: &[PathBuf]) -> Result<()> {
        let Some(first) = paths.first() else { return Ok(()) };
        let keys = paths.iter().map(|path| self.key_to_change(path)).collect::<Result<_>>()?;
        self.client.remove(keys).wait().map_err(|failure| self.error(&failure, "remove", first))
    }

    fn upload(&self, mut upload: Upload<'_>) -> Result<()> {
        let path = upload.path;
        let key = self.key_to_change(path)?;
        let failed = |failure| self.write_error(&failure, path);
        if upload.parts.len() <= 1 {
            let bytes = upload.parts.next().transpose()?.unwrap_or_default();
            (upload.seal)()?;
            return self
                .client
                .put(key, &bytes, PutMode::Overwrite, Some(upload.mark))
                .wait()
                .map(drop)
                .map_err(failed);
        }
        let multipart = Multipart::begin(&self.client, key, upload.mark).wait().map_err(failed)?;
        // The server would keep the parts of an upload that has failed, and charge for them.
        let abort = || _ = multipart.abort().wait();
        self.put_parts(&multipart, &mut upload)
            .inspect_err(|_| Caller::current().in_haste().enter(abort))
    }

    fn mark(&self, path: &Path) -> Result<Option<u64>> {
        let opening = Opening::start(&self.client, self.key(path)?, &Portion::Range(0..1), 1);
        match opening.wait(&self.client, path, Weak::new()) {
            Ok(object) => Ok(Some(object.mark.unwrap_or(object.version().stamp))),
            Err(failure) if failure.is_absent() => Ok(None),
            Err(failure) => Err(self.error(&failure, "read", path)),
        }
    }
}
