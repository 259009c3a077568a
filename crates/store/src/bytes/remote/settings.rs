//! How to reach one bucket, worked out from the user's options and from the environment.
//!
//! No `einstream.toml` has a say in this, so a folder that someone else made cannot send credentials elsewhere.

use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use einstream_tensor::{Error, Link, Result, parse_size, printable};

use super::{aws, azure, google};
use crate::bytes::StorageOptions;
use crate::bytes::url::{BASIC_AUTH, HEADER_PREFIX, OPTIONS_VARIABLE, QUERY, scheme_of};

/// The options of every kind of server.
const SHARED_OPTIONS: [&str; 9] = [
    "anon",
    "endpoint_url",
    "instance_metadata",
    "retries",
    "read_timeout",
    "latency",
    "bandwidth",
    QUERY,
    BASIC_AUTH,
];

const DEFAULT_RETRIES: u32 = 8;

/// S3 sends its first byte within a fifth of a second, so a silence of this many is most likely a lost request.
const DEFAULT_READ_TIMEOUT_SECONDS: f64 = 3.0;

/// No time that is given may be longer than a day.
const MAX_SECONDS: f64 = 86_400.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Provider {
    Aws,
    Google,
    Azure,
    Web,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Credentials {
    /// There are none, and requests are not signed.
    Anonymous,
    /// They are in the configuration.
    Given,
    /// The user has allowed asking the machine's instance-metadata service for them.
    InstanceMetadata,
}

/// What the `object_store` crate is told, by its own names.
pub type Configuration = Vec<(&'static str, String)>;

/// Gives the value of an environment variable, unless it is missing or empty.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Clone, PartialEq)]
pub struct Settings {
    /// The scheme and the bucket, or the host.
    pub root: String,
    pub provider: Provider,
    pub configuration: Configuration,
    pub credentials: Credentials,
    /// Added to the URL of each request.
    pub query: Option<String>,
    /// Added to the headers of each request.
    pub headers: Vec<(String, String)>,
    pub retries: u32,
    /// How long the server may be silent at a request's first attempt.
    pub read_timeout: Duration,
    pub link: Link,
}

/// The user's options and variables.
pub struct Supplied<'a> {
    options: StorageOptions,
    pub variable: Variables<'a>,
}

impl Supplied<'_> {
    /// The first of the options `names` that is given.
    pub fn option(&self, names: &[&str]) -> Option<String> {
        names.iter().find_map(|&name| self.options.0.get(name).cloned())
    }

    /// The same, or else the first of `variables` that is set.
    pub fn option_or_variable(&self, names: &[&str], variables: &[&str]) -> Option<String> {
        self.option(names).or_else(|| variables.iter().find_map(|name| (self.variable)(name)))
    }

    /// Whether the switch `name` is on.
    pub fn is_on(&self, name: &str) -> Result<bool> {
        Ok(self.parsed(name, "true or false")?.unwrap_or(false))
    }

    fn parsed<T: FromStr>(&self, name: &str, wanted: &str) -> Result<Option<T>> {
        let parse =
            |text: String| text.to_lowercase().parse().map_err(|_| wrong_value(name, wanted));
        self.option(&[name]).map(parse).transpose()
    }

    fn seconds(&self, name: &str) -> Result<Option<f64>> {
        let wanted = "a positive number of seconds";
        match self.parsed(name, wanted)? {
            Some(seconds) if !(f64::MIN_POSITIVE..MAX_SECONDS).contains(&seconds) => {
                Err(wrong_value(name, wanted))
            }
            seconds => Ok(seconds),
        }
    }

    /// Whether requests are to go unsigned, whatever credentials there are. A signed URL is its own credential.
    pub fn wants_no_signature(&self) -> Result<bool> {
        Ok(self.is_on("anon")? || self.option(&[QUERY]).is_some())
    }

    /// What to do if no credentials are found.
    pub fn without_credentials(&self) -> Result<Credentials> {
        let may_ask = self.is_on("instance_metadata")?;
        Ok(if may_ask { Credentials::InstanceMetadata } else { Credentials::Anonymous })
    }

    fn link(&self) -> Result<Link> {
        let mut link = Link::TYPICAL;
        if let Some(seconds) = self.seconds("latency")? {
            link.latency_microseconds = (seconds * 1e6) as u64;
        }
        if let Some(text) = self.option(&["bandwidth"]) {
            let rate = parse_size(&text).ok().filter(|&bytes| bytes > 0);
            let wanted = "the bytes of one second, such as 1GB";
            link.bytes_per_second = rate.ok_or_else(|| wrong_value("bandwidth", wanted))? as u64;
        }
        Ok(link)
    }

    fn headers(&self) -> Vec<(String, String)> {
        let mut headers = Vec::new();
        for (name, value) in &self.options.0 {
            if let Some(header) = name.strip_prefix(HEADER_PREFIX) {
                headers.push((header.into(), value.clone()));
            }
        }
        if let Some(user) = self.option(&[BASIC_AUTH]) {
            let encoded = base64::engine::general_purpose::STANDARD.encode(user);
            headers.push(("authorization".into(), format!("Basic {encoded}")));
        }
        headers
    }
}

/// The value is not shown, since a secret may have been given under the wrong name.
fn wrong_value(name: &str, wanted: &str) -> Error {
    Error::request(format!("the storage option {name} must be {wanted}"))
}

/// Whether the option `name` has a say in who a request is from.
fn is_of_identity(name: &str) -> bool {
    let words =
        ["key", "secret", "token", "profile", "connection_string", "tenant_id", "client_id"];
    name == "anon"
        || (!name.starts_with(HEADER_PREFIX) && words.iter().any(|word| name.contains(word)))
}

/// An error for an option that no kind of server has. One job may give the same options to several kinds.
fn check_names(options: &StorageOptions, usual: &[&str]) -> Result<()> {
    let all = [&SHARED_OPTIONS[..], aws::OPTIONS, google::OPTIONS, azure::OPTIONS].concat();
    let is_known = |name: &&String| all.contains(&name.as_str()) || name.starts_with(HEADER_PREFIX);
    let Some(unknown) = options.0.keys().find(|name| !is_known(name)) else { return Ok(()) };
    let known = [usual, &SHARED_OPTIONS].concat().join(", ");
    let unknown = printable(unknown.clone());
    Err(Error::request(format!("there is no storage option '{unknown}'; the options are {known}")))
}

impl Settings {
    pub fn resolve(root: &str, given: &StorageOptions, variable: Variables<'_>) -> Result<Self> {
        let (provider, usual_options) = match scheme_of(root).unwrap_or_default() {
            "s3" => (Provider::Aws, aws::OPTIONS),
            "gs" | "gcs" => (Provider::Google, google::OPTIONS),
            "az" | "abfs" => (Provider::Azure, azure::OPTIONS),
            "http" | "https" => (Provider::Web, &["headers"][..]),
            _ => {
                return Err(Error::request(
                    "this kind of URL is not supported; use s3, gs, az, http, https or file",
                ));
            }
        };
        let mut options = match variable(OPTIONS_VARIABLE) {
            Some(text) => {
                StorageOptions::from_json(&text).map_err(|error| error.within(OPTIONS_VARIABLE))?
            }
            None => StorageOptions::default(),
        };
        // Credentials count as a whole: a key from here and a token from there are nobody's.
        if given.0.keys().any(|name| is_of_identity(name)) {
            options.0.retain(|name, _| !is_of_identity(name));
        }
        options.0.extend(given.0.clone());
        check_names(&options, usual_options)?;
        let supplied = Supplied { options, variable };
        if provider != Provider::Web && supplied.option(&[BASIC_AUTH]).is_some() {
            let refusal = "a bucket's URL takes nothing before an @; give that as storage options";
            return Err(Error::request(refusal));
        }
        if root.ends_with('/') {
            return Err(Error::request("the URL names no bucket and no host"));
        }
        let (configuration, credentials) = match provider {
            Provider::Aws => aws::configure(&supplied)?,
            Provider::Google => google::configure(&supplied)?,
            Provider::Azure => azure::configure(&supplied)?,
            Provider::Web => (Vec::new(), Credentials::Anonymous),
        };
        let read_timeout =
            supplied.seconds("read_timeout")?.unwrap_or(DEFAULT_READ_TIMEOUT_SECONDS);
        Ok(Self {
            root: root.into(),
            provider,
            configuration,
            credentials,
            query: supplied.option(&[QUERY]),
            headers: if provider == Provider::Web { supplied.headers() } else { Vec::new() },
            retries: supplied.parsed("retries", "a whole number")?.unwrap_or(DEFAULT_RETRIES),
            read_timeout: Duration::from_secs_f64(read_timeout),
            link: supplied.link()?,
        })
    }
}

/// `endpoint`, which must be a web address. The library would panic at its first request otherwise.
pub fn checked_endpoint(endpoint: String) -> Result<String> {
    let has_host = |uri: http::Uri| matches!(uri.scheme_str(), Some("http" | "https"));
    if endpoint.parse().is_ok_and(has_host) && reqwest::Url::parse(&endpoint).is_ok() {
        return Ok(endpoint.trim_end_matches('/').into());
    }
    Err(wrong_value("endpoint_url", "an address that begins with https:// or http://"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(root: &str, options: &str, variables: &[(&str, &str)]) -> Result<Settings> {
        let variable = |name: &str| {
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        };
        Settings::resolve(root, &StorageOptions::from_json(options)?, &variable)
    }

    #[test]
    fn with_no_credentials_every_provider_is_anonymous() {
        // These are what a container on each cloud finds set.
        let variables = [
            ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "/role"),
            ("IDENTITY_ENDPOINT", "http://127.0.0.1:1"),
            ("AZURE_CLIENT_ID", "an identity"),
            ("AZURE_STORAGE_ACCOUNT_NAME", "account"),
        ];
        for root in ["s3://bucket", "gs://bucket", "az://container", "http://127.0.0.1"] {
            let settings = resolved(root, "{}", &variables).unwrap();
            assert_eq!(settings.credentials, Credentials::Anonymous, "{root}");
        }
    }

    #[test]
    fn options_come_before_variables_and_are_not_mixed_with_them() {
        let variables = [
            ("AWS_ACCESS_KEY_ID", "a"),
            ("AWS_SECRET_ACCESS_KEY", "b"),
            ("AWS_SESSION_TOKEN", "c"),
        ];
        let keys = |options| {
            let configuration = resolved("s3://bucket", options, &variables).unwrap().configuration;
            let is_key = |name: &str| name.contains("key") || name == "token";
            let found = configuration.into_iter().filter(|(name, _)| is_key(name));
            found.map(|(_, value)| value).collect::<String>()
        };
        assert_eq!(keys("{}"), "abc");
        assert_eq!(keys(r#"{"key": "x", "secret": "y"}"#), "xy");
        assert_eq!(keys(r#"{"anon": true}"#), "");
    }

    #[test]
    fn a_secret_for_azure_in_the_options_beats_one_of_any_kind_in_a_variable() {
        let principal = r#""tenant_id": "t", "client_id": "c", "client_secret": "x""#;
        for given in [r#""sas_token": "x""#, principal] {
            let options = format!(r#"{{"account_name": "account", {given}}}"#);
            let alone = resolved("az://container", &options, &[]).unwrap();
            for variable in [
                ("AZURE_STORAGE_ACCOUNT_KEY", "a"),
                ("AZURE_STORAGE_SAS_TOKEN", "b"),
                ("AZURE_STORAGE_CONNECTION_STRING", "AccountName=other;AccountKey=a"),
            ] {
                let settings = resolved("az://container", &options, &[variable]).unwrap();
                assert_eq!(settings.configuration, alone.configuration, "{variable:?}");
            }
        }
    }

    #[test]
    fn an_overruled_connection_string_still_names_the_account() {
        let variable = ("AZURE_STORAGE_CONNECTION_STRING", "AccountName=account;AccountKey=a");
        let found = resolved("az://container", r#"{"sas_token": "x"}"#, &[variable]).unwrap();
        let named =
            resolved("az://container", r#"{"account_name": "account", "sas_token": "x"}"#, &[]);
        assert_eq!(found.configuration, named.unwrap().configuration);
    }

    #[test]
    fn credentials_are_not_mixed_with_those_for_every_bucket() {
        let given = r#"{"key": "x", "secret": "y"}"#;
        let alone = resolved("s3://bucket", given, &[]).unwrap();
        for usual in [
            r#"{"key": "a", "secret": "b", "token": "c", "retries": 1}"#,
            r#"{"anon": true, "retries": 1}"#,
        ] {
            let settings = resolved("s3://bucket", given, &[(OPTIONS_VARIABLE, usual)]).unwrap();
            assert_eq!(settings.configuration, alone.configuration);
            assert_eq!(settings.retries, 1);
        }
    }

    #[test]
    fn a_wrong_option_is_named_and_its_value_is_not() {
        for name in ["secert", "retries", "anon", "endpoint_url", "latency", "bandwidth", "secret"]
        {
            let options = format!(r#"{{"{name}": "hunter2"}}"#);
            let error = resolved("s3://bucket", &options, &[]).err().unwrap().to_string();
            assert!(error.contains(name) && !error.contains("hunter2"), "{error}");
        }
    }
}
