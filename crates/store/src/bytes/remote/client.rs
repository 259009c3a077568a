//! The connections to one bucket, and the loop that tries a request until it succeeds.
//!
//! The library's own retries are off. It would not try a conditional put again, nor a body from a server
//! without ETags, and it has one fixed limit on a request's time, however long the body.

use std::collections::VecDeque;
use std::path::{Component, Path};
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use einstream_tensor::{Error, Result};
use http::{HeaderMap, HeaderValue};
use object_store::aws::{AmazonS3Builder, AwsCredential};
use object_store::azure::{AzureCredential, MicrosoftAzureBuilder};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::http::HttpBuilder;
use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::path::Path as Key;
use object_store::{ClientOptions, ObjectStore, RetryConfig, StaticCredentialProvider};

use super::aws::is_region;
use super::failure::{Answer, Failure};
use super::settings::{Credentials, Provider, Settings, checked_endpoint};
use super::tasks::Pending;
use super::transport::{ATTEMPT, Additions, Attempt};
use crate::bytes::Caller;

/// So many clients stay, with their connections, for the next array in the same bucket.
const KEPT_CLIENTS: usize = 8;

/// The pause before the second attempt. Each later one is twice as long, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The wait for a silent server doubles too, at most so many times.
const MAX_PATIENCE_DOUBLINGS: u32 = 4;

/// Nothing is heard while a body is sent, so its time at this rate is added to the wait.
const SLOW_UPLOAD_BYTES_PER_SECOND: f64 = 1e6;

/// A caller in haste waits this long for an answer, and makes no new attempt after twice that.
const HASTY_PATIENCE: Duration = Duration::from_millis(700);

/// A store that can be listed and written, which a web server's cannot.
pub trait Cloud: ObjectStore + MultipartStore + PaginatedListStore {}
impl<T: ObjectStore + MultipartStore + PaginatedListStore> Cloud for T {}

/// The library's client.
#[derive(Clone)]
pub struct Store {
    pub objects: Arc<dyn ObjectStore>,
    cloud: Option<Arc<dyn Cloud>>,
    /// The region that the server has named, if the settings had another.
    region: Option<String>,
    /// Its connections are of no use to a forked child.
    process_id: u32,
}

impl Store {
    fn new(settings: &Settings, region: Option<String>) -> object_store::Result<Self> {
        // This does nothing if the program has chosen a provider already.
        #[allow(deprecated, reason = "its successor may need cmake to build")]
        drop(rustls::crypto::ring::default_provider().install_default());
        let Settings { root, configuration, .. } = settings;
        let is_plain = |(_, value): &(&str, String)| value.starts_with("http://");
        // A machine may have no certificates at all, and a bucket without TLS needs none.
        let options = ClientOptions::new()
            .with_allow_http(true)
            .with_no_system_certificates(configuration.iter().any(is_plain))
            .with_timeout_disabled();
        let retry = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        let additions = Additions { query: settings.query.clone(), headers: headers(settings)? };
        let bucket = root.split_once("://").map_or("", |(_, bucket)| bucket);

        // Without credentials the library would ask the instance-metadata service. So an anonymous client is
        // given empty ones, besides being told to use none.
        macro_rules! cloud {
            ($builder:expr, $empty_credentials:expr) => {{
                let mut builder = $builder
                    .with_client_options(options)
                    .with_retry(retry)
                    .with_http_connector(additions);
                let moved = region.iter().map(|region| ("region", region.clone()));
                for (name, value) in configuration.iter().cloned().chain(moved) {
                    builder = builder.with_config(name.parse()?, value);
                }
                if settings.credentials == Credentials::Anonymous {
                    let empty = Arc::new(StaticCredentialProvider::new($empty_credentials));
                    builder = builder.with_skip_signature(true).with_credentials(empty);
                }
                Arc::new(builder.build()?)
            }};
        }
        let process_id = std::process::id();
        let cloud: Arc<dyn Cloud> = match settings.provider {
            Provider::Aws => cloud!(
                AmazonS3Builder::new().with_bucket_name(bucket),
                AwsCredential { key_id: String::new(), secret_key: String::new(), token: None }
            ),
            Provider::Google => cloud!(
                GoogleCloudStorageBuilder::new().with_bucket_name(bucket),
                GcpCredential { bearer: String::new() }
            ),
            Provider::Azure => cloud!(
                MicrosoftAzureBuilder::new().with_container_name(bucket),
                AzureCredential::SASToken(Vec::new())
            ),
            Provider::Web => {
                let builder = HttpBuilder::new().with_url(root).with_client_options(options);
                let store = builder.with_retry(retry).with_http_connector(additions).build()?;
                return Ok(Self { objects: Arc::new(store), cloud: None, region, process_id });
            }
        };
        Ok(Self { objects: cloud.clone(), cloud: Some(cloud), region, process_id })
    }

    /// Callers ask [`Client::is_cloud`] first.
    pub fn cloud(&self) -> object_store::Result<&dyn Cloud> {
        self.cloud.as_deref().ok_or_else(|| invalid("a web server can only be read"))
    }
}

fn invalid(why: &str) -> object_store::Error {
    object_store::Error::Generic { store: "HTTP", source: why.into() }
}

fn headers(settings: &Settings) -> object_store::Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in &settings.headers {
        let (Ok(name), Ok(mut value)) =
            (name.parse::<http::HeaderName>(), value.parse::<HeaderValue>())
        else {
            return Err(invalid("a header has a character that HTTP does not allow"));
        };
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(headers)
}

pub struct Client {
    pub settings: Settings,
    store: Mutex<Store>,
}

impl Client {
    /// The client for `settings`, which is an earlier one if that had the same.
    pub fn shared(settings: Settings) -> Result<Arc<Self>> {
        static KEPT: Mutex<VecDeque<Arc<Client>>> = Mutex::new(VecDeque::new());
        let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(client) = kept.iter().find(|client| client.settings == settings) {
            return Ok(Arc::clone(client));
        }
        let host = settings.root.split_once("://").map_or("", |(_, host)| host);
        checked_endpoint(format!("https://{host}"))
            .map_err(|_| Error::request("that is not the name of a bucket or of a host"))?;
        let store = Store::new(&settings, None)
            .map_err(|cause| Error::request(without_values(cause.to_string(), &settings)))?;
        let client = Arc::new(Self { settings, store: Mutex::new(store) });
        kept.truncate(KEPT_CLIENTS - 1);
        kept.push_front(Arc::clone(&client));
        Ok(client)
    }

    pub fn is_cloud(&self) -> bool {
        self.settings.provider != Provider::Web
    }

    /// Whether a range can be counted from an object's end.
    pub fn has_suffix_ranges(&self) -> bool {
        self.settings.provider != Provider::Azure
    }

    /// The key of the object at `path`, unless that is not in this bucket.
    pub fn key_of(&self, path: &Path) -> Option<Key> {
        let mut parts: Vec<&str> = Vec::new();
        for part in path.strip_prefix(&self.settings.root).ok()?.components() {
            match part {
                Component::Normal(name) => parts.push(name.to_str()?),
                Component::ParentDir => _ = parts.pop()?,
                _ => {}
            }
        }
        // A web address has escapes, while a bucket's key stands for itself.
        let key = parts.join("/");
        if self.is_cloud() { Key::parse(key).ok() } else { Key::from_url_path(key).ok() }
    }

    /// The library's client, made anew after a fork, or for the `region` that the server has named.
    fn store(&self, region: Option<String>) -> Answer<Store> {
        let mut store = self.store.lock().unwrap_or_else(PoisonError::into_inner);
        let has_moved = region.is_some() && region != store.region;
        if has_moved || store.process_id != std::process::id() {
            let fresh =
                Store::new(&self.settings, region.or(store.region.clone())).map_err(|cause| {
                    Failure::Broken(without_values(cause.to_string(), &self.settings))
                })?;
            // Closing a parent's connections would disturb the parent.
            std::mem::forget(std::mem::replace(&mut *store, fresh));
        }
        Ok(store.clone())
    }

    /// Starts the request that `send` makes, whose body has `upload_bytes`.
    pub fn start<T, Sending>(
        self: &Arc<Self>,
        upload_bytes: usize,
        send: impl Fn(Store) -> Sending + Send + 'static,
    ) -> Pending<T>
    where
        T: Send + 'static,
        Sending: Future<Output = object_store::Result<T>> + Send,
    {
        let client = Arc::clone(self);
        let caller = Caller::current();
        Pending::start(async move {
            let start = Instant::now();
            let mut region = None;
            let mut attempts = 0;
            loop {
                let patience = client.patience(&caller, attempts, upload_bytes);
                attempts += 1;
                let attempt = Arc::new(Attempt::new(&caller));
                let sending =
                    ATTEMPT.scope(Arc::clone(&attempt), send(client.store(region.clone())?));
                let outcome = unless_silent(sending, &attempt, patience).await;
                let heard = attempt.heard().clone();
                let failure = match outcome {
                    Some(Ok(answer)) => return Ok(answer),
                    Some(Err(error)) => Failure::of(&error, heard.status, attempts),
                    None => {
                        let why =
                            format!("the server was silent for {:.1} s", patience.as_secs_f64());
                        Failure::broken(&why, attempts)
                    }
                };
                if region.is_none() && client.is_wrong_region(&failure) {
                    region = heard.region.filter(|name| is_region(name));
                    if region.is_some() {
                        continue;
                    }
                }
                let is_late = caller.is_in_haste() && start.elapsed() >= 2 * HASTY_PATIENCE;
                if !heard.was_sent
                    || !failure.may_pass()
                    || attempts > client.settings.retries
                    || is_late
                {
                    return Err(failure);
                }
                tokio::time::sleep(pause_after(attempts)).await;
            }
        })
    }

    /// How long the server may be silent, after so many `attempts` have failed.
    fn patience(&self, caller: &Caller, attempts: u32, upload_bytes: usize) -> Duration {
        if caller.is_in_haste() {
            return HASTY_PATIENCE;
        }
        let sending = Duration::from_secs_f64(upload_bytes as f64 / SLOW_UPLOAD_BYTES_PER_SECOND);
        (self.settings.read_timeout + sending) * (1 << attempts.min(MAX_PATIENCE_DOUBLINGS))
    }

    /// Whether `failure` is how S3 answers for a bucket in another region.
    fn is_wrong_region(&self, failure: &Failure) -> bool {
        let statuses = [http::StatusCode::MOVED_PERMANENTLY, http::StatusCode::BAD_REQUEST];
        self.settings.provider == Provider::Aws
            && statuses.iter().any(|&status| failure.has_status(status))
    }
}

/// The outcome of `sending`, or `None` once its attempt has made no progress for as long as `patience`.
async fn unless_silent<T>(
    sending: impl Future<Output = T>,
    attempt: &Attempt,
    patience: Duration,
) -> Option<T> {
    let mut sending = pin!(sending);
    loop {
        let before = attempt.progress.load(Relaxed);
        match tokio::time::timeout(patience, &mut sending).await {
            Ok(outcome) => return Some(outcome),
            Err(_) if attempt.progress.load(Relaxed) == before => return None,
            Err(_) => {}
        }
    }
}

/// Up to half of a pause is left out at random, so that requests that failed together do not return together.
fn pause_after(attempts: u32) -> Duration {
    let longest = FIRST_PAUSE.saturating_mul(2u32.saturating_pow(attempts - 1)).min(LONGEST_PAUSE);
    longest.mul_f64(1.0 - fastrand::f64() / 2.0)
}

/// The library's `message` about its configuration, without any value that it quotes from there.
fn without_values(mut message: String, settings: &Settings) -> String {
    for (name, value) in &settings.configuration {
        if !value.is_empty() {
            message = message.replace(value, &format!("<{name}>"));
        }
    }
    message
}
