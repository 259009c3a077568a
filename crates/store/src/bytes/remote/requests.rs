//! The kinds of request. Each function starts one, which is tried again as often as it takes.

use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use memmap2::MmapOptions;
use object_store::list::{PaginatedListOptions, PaginatedListResult};
use object_store::multipart::PartId;
use object_store::path::Path as Key;
use object_store::{
    Attribute, Attributes, GetOptions, GetRange, MultipartId, ObjectMeta, ObjectStoreExt, PutMode,
    PutMultipartOptions, PutOptions, PutPayload, PutResult,
};

use super::client::Client;
use super::tasks::Pending;
use super::transport::Attempt;
use crate::bytes::{Tag, fingerprint};

/// The name under which an uploaded object's metadata has its mark.
const MARK: &str = "einstream";

/// Joining parts takes a server about as long as receiving this share of them would.
const JOINING_SHARE: usize = 100;

/// A body that is shorter than this stays on the heap.
const MIN_MAPPED_BYTES: usize = 128 << 10;

/// Bytes of an object, and what the server has said of it.
pub struct Fetched {
    /// Where in the object they begin.
    pub start: u64,
    pub bytes: Vec<u8>,
    pub meta: ObjectMeta,
    pub mark: Option<u64>,
    pub is_web_page: bool,
}

impl Fetched {
    pub fn range(&self) -> Range<u64> {
        self.start..self.start + self.bytes.len() as u64
    }

    pub fn tag(&self) -> Tag {
        Tag { e_tag: self.meta.e_tag.clone(), version: self.meta.version.clone() }
    }
}

/// A number for one version of an object, which is the same in a listing and in a response. Servers quote the
/// ETag in one of those and not in the other.
pub fn stamp_of(meta: &ObjectMeta) -> u64 {
    match &meta.e_tag {
        Some(e_tag) => fingerprint(&(e_tag.trim_start_matches("W/").trim_matches('"'), meta.size)),
        None => fingerprint(&(meta.last_modified.timestamp(), meta.size)),
    }
}

/// `bytes` as the body of a request. Long ones are copied to pages that go back to the system once they are sent. On the
/// heap, each of a run's many threads would keep as much as it ever had in flight.
fn payload_of(bytes: &[u8]) -> PutPayload {
    if bytes.len() >= MIN_MAPPED_BYTES
        && let Ok(mut pages) = MmapOptions::new().len(bytes.len()).populate().map_anon()
    {
        pages.copy_from_slice(bytes);
        return bytes::Bytes::from_owner(pages).into();
    }
    bytes.to_vec().into()
}

fn mark_attribute() -> Attribute {
    Attribute::Metadata(MARK.into())
}

fn marked(mark: Option<u64>) -> Attributes {
    mark.map(|mark| (mark_attribute(), mark.to_string())).into_iter().collect()
}

impl Client {
    /// Fetches `range` of an object, or all of it. Only the bytes `kept` of the response are kept, and it is read no
    /// further.
    pub fn get(
        self: &Arc<Self>,
        key: Key,
        range: Option<GetRange>,
        kept: Range<u64>,
    ) -> Pending<Fetched> {
        self.start(0, move |store| {
            let key = key.clone();
            let kept = kept.clone();
            let options = GetOptions { range: range.clone(), ..GetOptions::default() };
            async move {
                let result = store.objects.get_opts(&key, options).await?;
                Attempt::await_room().await;
                let attribute = |name| result.attributes.get(&name).map(|value| value.to_string());
                let whole_len = result.range.end - result.range.start;
                let len = whole_len.min(kept.end).saturating_sub(kept.start) as usize;
                let mut fetched = Fetched {
                    start: result.range.start + kept.start,
                    bytes: Vec::with_capacity(len),
                    meta: result.meta.clone(),
                    mark: attribute(mark_attribute()).and_then(|text| text.parse().ok()),
                    is_web_page: attribute(Attribute::ContentType)
                        .is_some_and(|kind| kind.starts_with("text/html")),
                };
                // Only a body that is read to its end leaves its connection to the next request.
                let mut frames = result.into_stream();
                let mut to_skip = kept.start as usize;
                while (fetched.bytes.len() < len || whole_len <= kept.end)
                    && let Some(frame) = frames.next().await
                {
                    let frame = frame?;
                    Attempt::note_arrival(frame.len());
                    let wanted = frame.get(to_skip..).unwrap_or_default();
                    to_skip = to_skip.saturating_sub(frame.len());
                    fetched
                        .bytes
                        .extend_from_slice(&wanted[..wanted.len().min(len - fetched.bytes.len())]);
                }
                if fetched.bytes.len() < len {
                    let source = "the response was cut short".into();
                    return Err(object_store::Error::Generic { store: "HTTP", source });
                }
                Ok(fetched)
            }
        })
    }

    /// One page of what is below `folder`: at any depth, or else only its own entries.
    pub fn list(
        self: &Arc<Self>,
        folder: &Key,
        is_deep: bool,
        page_token: Option<String>,
    ) -> Pending<PaginatedListResult> {
        let prefix = (!folder.as_ref().is_empty()).then(|| format!("{folder}/"));
        let delimiter = (!is_deep).then_some("/".into());
        let options = PaginatedListOptions { delimiter, page_token, ..Default::default() };
        self.start(0, move |store| {
            let prefix = prefix.clone();
            let options = options.clone();
            async move { store.cloud()?.list_paginated(prefix.as_deref(), options).await }
        })
    }

    pub fn put(
        self: &Arc<Self>,
        key: Key,
        bytes: &[u8],
        mode: PutMode,
        mark: Option<u64>,
    ) -> Pending<PutResult> {
        let payload = payload_of(bytes);
        let options = PutOptions { mode, attributes: marked(mark), ..PutOptions::default() };
        self.start(payload.content_length(), move |store| {
            let key = key.clone();
            let payload = payload.clone();
            let options = options.clone();
            async move { store.objects.put_opts(&key, payload, options).await }
        })
    }

    pub fn copy(self: &Arc<Self>, from: Key, to: Key) -> Pending<PutResult> {
        self.start(0, move |store| {
            let from = from.clone();
            let to = to.clone();
            async move {
                store.objects.copy(&from, &to).await?;
                Ok(PutResult { e_tag: None, version: None, extensions: Default::default() })
            }
        })
    }

    /// Removes those of `keys` that exist.
    pub fn remove(self: &Arc<Self>, keys: Vec<Key>) -> Pending<()> {
        self.start(0, move |store| {
            let keys = stream::iter(keys.clone()).map(Ok).boxed();
            async move {
                let mut outcomes = store.objects.delete_stream(keys);
                while let Some(outcome) = outcomes.next().await {
                    match outcome {
                        Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                        Err(error) => return Err(error),
                    }
                }
                Ok(())
            }
        })
    }
}

/// An upload in parts, once it is begun.
#[derive(Clone)]
pub struct Multipart {
    client: Arc<Client>,
    key: Key,
    id: MultipartId,
}

impl Multipart {
    pub fn begin(client: &Arc<Client>, key: Key, mark: u64) -> Pending<Self> {
        let sender = Arc::clone(client);
        client.start(0, move |store| {
            let client = Arc::clone(&sender);
            let key = key.clone();
            async move {
                let options =
                    PutMultipartOptions { attributes: marked(Some(mark)), ..Default::default() };
                let id = store.cloud()?.create_multipart_opts(&key, options).await?;
                Ok(Self { client, key, id })
            }
        })
    }

    pub fn put_part(&self, number: usize, bytes: Vec<u8>) -> Pending<PartId> {
        let upload = self.clone();
        let payload = PutPayload::from(bytes);
        self.client.start(payload.content_length(), move |store| {
            let Self { key, id, .. } = upload.clone();
            let payload = payload.clone();
            async move { store.cloud()?.put_part(&key, &id, number, payload).await }
        })
    }

    /// Joins the `parts`, which have `bytes` together, into the object.
    pub fn complete(&self, parts: Vec<PartId>, bytes: usize) -> Pending<PutResult> {
        let upload = self.clone();
        self.client.start(bytes / JOINING_SHARE, move |store| {
            let Self { key, id, .. } = upload.clone();
            let parts = parts.clone();
            async move { store.cloud()?.complete_multipart(&key, &id, parts).await }
        })
    }

    pub fn abort(&self) -> Pending<()> {
        let upload = self.clone();
        self.client.start(0, move |store| {
            let Self { key, id, .. } = upload.clone();
            async move { store.cloud()?.abort_multipart(&key, &id).await }
        })
    }
}
