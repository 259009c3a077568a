//! The address of Google Cloud Storage and the credentials for it, found as gcsfs finds them.

use std::path::{Path, PathBuf};

use einstream_tensor::{Error, Result};

use super::settings::{Configuration, Credentials, Supplied, checked_endpoint};

/// gcsfs needs `project` only to make and list buckets, so it is accepted and not used.
pub const OPTIONS: &[&str] = &["token", "project"];

/// The file that `gcloud auth application-default login` leaves, or that a variable names.
fn default_credentials(supplied: &Supplied<'_>) -> Option<String> {
    let in_folder = |variable: &str, folder: &str| {
        let home = PathBuf::from((supplied.variable)(variable)?);
        let file = home.join(folder).join("application_default_credentials.json");
        file.to_str().filter(|_| file.is_file()).map(String::from)
    };
    (supplied.variable)("GOOGLE_APPLICATION_CREDENTIALS")
        .or_else(|| in_folder("HOME", ".config/gcloud"))
        .or_else(|| in_folder("APPDATA", "gcloud"))
}

pub fn configure(supplied: &Supplied<'_>) -> Result<(Configuration, Credentials)> {
    let mut configuration = Vec::new();
    if let Some(endpoint) =
        supplied.option_or_variable(&["endpoint_url"], &["STORAGE_EMULATOR_HOST"])
    {
        configuration.push(("base_url", checked_endpoint(endpoint)?));
    }
    if supplied.wants_no_signature()? {
        return Ok((configuration, Credentials::Anonymous));
    }
    let found = match supplied.option(&["token"]).as_deref() {
        Some("anon") => return Ok((configuration, Credentials::Anonymous)),
        None | Some("google_default" | "cloud") => {
            default_credentials(supplied).map(|file| ("application_credentials", file))
        }
        Some(key) if key.starts_with('{') => Some(("service_account_key", key.into())),
        Some(file) if Path::new(file).is_file() => Some(("application_credentials", file.into())),
        Some(file) if file.ends_with(".json") => {
            return Err(Error::request("the file that the storage option token names is missing"));
        }
        Some(token) => Some(("bearer_token", token.into())),
    };
    let credentials =
        if found.is_some() { Credentials::Given } else { supplied.without_credentials()? };
    configuration.extend(found);
    Ok((configuration, credentials))
}
