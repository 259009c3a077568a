//! S3 and its kin, Google Cloud Storage, Azure and plain web servers, by way of the `object_store` crate.
//!
//! That crate is asynchronous, and nothing else in einstream is. Requests run as tasks on a few threads of
//! their own, and the thread that started them waits for each when it needs the answer.
//!
//! | File | Its job |
//! |---|---|
//! | `settings`, `aws`, `google`, `azure` | From options, variables and profiles to an address and credentials |
//! | `tasks` | Starts a request, and waits for it |
//! | `transport` | Sees each HTTP exchange: counts it, notes its status, and adds a signed URL's query |
//! | `client`, `failure` | Tries a request again until it succeeds, or says why it did not |
//! | `requests` | The kinds of request |
//! | `object`, `ranges` | An object, and its ranges: merged, split, and fetched ahead |
//! | `folder`, `inquiry` | A bucket, and what it remembers while metadata is read |

mod aws;
mod azure;
mod client;
mod failure;
mod folder;
mod google;
mod inquiry;
mod object;
mod ranges;
mod requests;
mod settings;
mod tasks;
mod transport;

use std::sync::Arc;

use einstream_tensor::Result;

use super::{SharedFolder, StorageOptions};
use client::Client;
use folder::RemoteFolder;
use settings::Settings;

/// The bucket, or the web server, at `root`. Nothing is sent yet.
pub fn connect(root: &str, options: &StorageOptions) -> Result<SharedFolder> {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let client = Settings::resolve(root, options, &variable).and_then(Client::shared);
    Ok(Arc::new(RemoteFolder::new(client.map_err(|error| error.within(root))?)))
}
