//! A layer between the `object_store` crate and its HTTP client.
//!
//! That crate's errors do not give a response's status, and its web store reports some other statuses as "not
//! found". So the status is noted here. A signed URL's query is added here too, where no message can quote it.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use http::HeaderMap;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};

use crate::bytes::Caller;
use crate::bytes::caller::Meter;
use crate::bytes::window::Room;

/// The header in which S3 names a bucket's region.
const REGION_HEADER: &str = "x-amz-bucket-region";

/// How often a response that has no room looks for some.
const GLANCE: Duration = Duration::from_millis(1);

/// One attempt at a request.
pub struct Attempt {
    pub meter: Arc<Meter>,
    room: Option<Arc<Room>>,
    /// Grows whenever something arrives.
    pub progress: AtomicU64,
    heard: Mutex<Heard>,
}

/// What is known of an attempt's last exchange with the server.
#[derive(Clone, Default)]
pub struct Heard {
    pub was_sent: bool,
    pub status: Option<u16>,
    pub region: Option<String>,
}

tokio::task_local! {
    /// The attempt that this task is making.
    pub static ATTEMPT: Arc<Attempt>;
}

impl Attempt {
    pub fn new(caller: &Caller) -> Self {
        Self {
            meter: Arc::clone(&caller.meter),
            room: caller.room.clone(),
            progress: AtomicU64::new(0),
            heard: Mutex::default(),
        }
    }

    pub fn heard(&self) -> MutexGuard<'_, Heard> {
        self.heard.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns once there is room for the body of this task's response.
    pub async fn await_room() {
        let attempt = ATTEMPT.get();
        while attempt.room.as_ref().is_some_and(|room| !room.admits_body()) {
            // It is not the server that is silent.
            attempt.progress.fetch_add(1, Relaxed);
            tokio::time::sleep(GLANCE).await;
        }
    }

    /// Notes that `bytes` of an object have arrived for this task.
    pub fn note_arrival(bytes: usize) {
        ATTEMPT.with(|attempt| {
            attempt.progress.fetch_add(1, Relaxed);
            attempt.meter.bytes_downloaded.fetch_add(bytes as u64, Relaxed);
        });
    }
}

/// What is added to each request. It makes the HTTP clients that do so.
#[derive(Clone)]
pub struct Additions {
    pub query: Option<String>,
    pub headers: HeaderMap,
}

impl fmt::Debug for Additions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Additions").finish_non_exhaustive()
    }
}

impl HttpConnector for Additions {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let inner = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(Transport { inner, additions: self.clone() }))
    }
}

#[derive(Debug)]
struct Transport {
    inner: HttpClient,
    additions: Additions,
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if let Some(query) = &self.additions.query {
            let joint = if request.uri().query().is_some() { '&' } else { '?' };
            let uri = format!("{}{joint}{query}", request.uri()).parse::<http::Uri>();
            *request.uri_mut() =
                uri.map_err(|cause| HttpError::new(HttpErrorKind::Unknown, cause))?;
        }
        request.headers_mut().extend(self.additions.headers.clone());

        let attempt = ATTEMPT.get();
        *attempt.heard() = Heard { was_sent: true, ..Heard::default() };
        attempt.meter.requests.fetch_add(1, Relaxed);
        attempt.meter.bytes_uploaded.fetch_add(request.body().content_length() as u64, Relaxed);
        let response = self.inner.execute(request).await?;
        let region = response.headers().get(REGION_HEADER).and_then(|value| value.to_str().ok());
        *attempt.heard() = Heard {
            was_sent: true,
            status: Some(response.status().as_u16()),
            region: region.map(String::from),
        };
        attempt.progress.fetch_add(1, Relaxed);
        Ok(response)
    }
}
