//! Why a request has failed.
//!
//! The library's messages quote URLs and the bodies of responses, and S3 repeats parts of the credentials in
//! those. So of a refusal only the status and the server's code for it are kept.

use std::path::Path;

use einstream_tensor::{Error, ErrorKind};
use http::StatusCode;

use super::settings::{Credentials, Provider, Settings};

/// What a request gives.
pub type Answer<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub enum Failure {
    /// The server has answered with a status that is no success, and perhaps a code such as `NoSuchBucket`.
    Status { status: StatusCode, code: Option<String>, attempts: u32 },
    /// There was no answer, or it was cut short, for this reason.
    Broken(String),
    /// The server sends only whole objects.
    NoRanges,
    /// The caller has stopped waiting.
    Stopped,
}

impl Failure {
    /// The failure that the library's `error` is, after a response with `status`, if one came.
    pub fn of(error: &object_store::Error, status: Option<u16>, attempts: u32) -> Self {
        let status = status.and_then(|status| StatusCode::from_u16(status).ok());
        let text = error.to_string();
        if let Some(status) = status.filter(|status| !status.is_success()) {
            let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once('<'));
            let is_word = |code: &&str| code.bytes().all(|byte| byte.is_ascii_alphanumeric());
            let code = code.map(|(code, _)| code).filter(is_word).map(String::from);
            return Self::Status { status, code, attempts };
        }
        let is_whole = matches!(error, object_store::Error::NotSupported { .. })
            || text.contains("non-partial");
        if status == Some(StatusCode::OK) && is_whole {
            return Self::NoRanges;
        }
        let mut innermost: &dyn std::error::Error = error;
        while let Some(cause) = innermost.source() {
            innermost = cause;
        }
        let cause = innermost.to_string();
        Self::broken(cause.split(['<', '\n']).next().unwrap_or_default(), attempts)
    }

    pub fn broken(why: &str, attempts: u32) -> Self {
        Self::Broken(format!("{why}{}", after(attempts)))
    }

    pub fn has_status(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Status { status, .. } if *status == wanted)
    }

    /// Whether the server has said that there is no such object. Nothing else means that.
    pub fn is_absent(&self) -> bool {
        self.has_status(StatusCode::NOT_FOUND)
    }

    /// Whether the server has refused for want of permission.
    pub fn is_refusal(&self) -> bool {
        self.has_status(StatusCode::FORBIDDEN) || self.has_status(StatusCode::UNAUTHORIZED)
    }

    /// Whether the same request may well succeed a moment later.
    pub fn may_pass(&self) -> bool {
        match self {
            // S3 reports with two codes of its own that a body came too slowly, and that two conditional puts met.
            Self::Status { status, code, .. } => {
                (status.is_server_error() && *status != StatusCode::NOT_IMPLEMENTED)
                    || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(status)
                    || matches!(
                        code.as_deref(),
                        Some("RequestTimeout" | "IncompleteBody" | "ConditionalRequestConflict")
                    )
            }
            Self::Broken(_) => true,
            Self::NoRanges | Self::Stopped => false,
        }
    }

    /// The error for failing so to do `action` to the object at `path`.
    pub fn error(&self, action: &str, path: &Path, settings: &Settings) -> Error {
        let why = match self {
            Self::Stopped => return Error::stopped(),
            Self::Broken(why) => why.clone(),
            Self::NoRanges => "its server does not send parts of a file; download it first".into(),
            Self::Status { status, code, attempts } => {
                let code = code.as_ref().map(|code| format!(" ({code})")).unwrap_or_default();
                let advice = if self.is_refusal() { advice_on_refusal(settings) } else { "" };
                format!("the server answered {status}{code}{}{advice}", after(*attempts))
            }
        };
        let kind = if self.is_absent() { ErrorKind::NotFound } else { ErrorKind::Io };
        Error::new(kind, format!("cannot {action} {}: {why}", path.display()))
    }
}

fn after(attempts: u32) -> String {
    if attempts > 1 { format!(", at the last of {attempts} attempts") } else { String::new() }
}

fn advice_on_refusal(settings: &Settings) -> &'static str {
    match settings.credentials {
        _ if settings.query.is_some() => "; the signed URL may have expired",
        _ if settings.provider == Provider::Web => {
            "; check the address, and any headers that it needs"
        }
        Credentials::Anonymous => {
            "; the request had no credentials, so give some, or on a cloud's own machine the storage option instance_metadata"
        }
        Credentials::Given | Credentials::InstanceMetadata => {
            "; check the name, the credentials, and what they allow"
        }
    }
}
