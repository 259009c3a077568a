//! The address of an S3 server and the credentials for it, found as s3fs and the AWS tools find them.

use std::path::PathBuf;

use configparser::ini::Ini;
use einstream_tensor::{Error, Result, printable};

use super::settings::{Configuration, Credentials, Supplied, checked_endpoint};

pub const OPTIONS: &[&str] = &[
    "key",
    "secret",
    "token",
    "profile",
    "region_name",
    "requester_pays",
    "aws_access_key_id",
    "aws_secret_access_key",
    "aws_session_token",
    "region",
];

/// One profile of `~/.aws/credentials` and `~/.aws/config`.
struct Profile {
    /// Each file that exists, with the name of the profile's section in it.
    sections: Vec<(Ini, String)>,
}

impl Profile {
    fn read(supplied: &Supplied<'_>, name: &str) -> Result<Self> {
        let home = supplied.option_or_variable(&[], &["HOME", "USERPROFILE"]);
        let in_config = if name == "default" { name.into() } else { format!("profile {name}") };
        let files = [
            ("AWS_SHARED_CREDENTIALS_FILE", "credentials", name.to_owned()),
            ("AWS_CONFIG_FILE", "config", in_config),
        ];
        let mut sections = Vec::new();
        for (variable, file, section) in files {
            let usual = || Some(PathBuf::from_iter([home.as_deref()?, ".aws", file]));
            let path = (supplied.variable)(variable).map(PathBuf::from).or_else(usual);
            let Some(path) = path.filter(|path| path.is_file()) else { continue };
            let mut parsed = Ini::new_cs();
            parsed.set_inline_comment_symbols(Some(&[]));
            // The parser's own message might quote a secret.
            let unreadable =
                |_| Error::request(format!("cannot read the profiles in {}", path.display()));
            parsed.load(&path).map_err(unreadable)?;
            sections.push((parsed, section));
        }
        Ok(Self { sections })
    }

    fn exists(&self) -> bool {
        self.sections.iter().any(|(file, section)| file.sections().contains(section))
    }

    fn get(&self, key: &str) -> Option<String> {
        let value = self.sections.iter().find_map(|(file, section)| file.get(section, key));
        value.filter(|value| !value.is_empty())
    }
}

/// The key, the secret and the token that `get` gives, by the names that profiles have for them.
fn keys(get: &dyn Fn(&str) -> Option<String>) -> Result<Option<Configuration>> {
    match (get("aws_access_key_id"), get("aws_secret_access_key")) {
        (Some(key), Some(secret)) => {
            let mut found = vec![("access_key_id", key), ("secret_access_key", secret)];
            found.extend(get("aws_session_token").map(|token| ("token", token)));
            // They go into headers, and the library panics at any other character.
            if !found.iter().all(|(_, value)| value.bytes().all(|byte| byte.is_ascii_graphic())) {
                return Err(Error::request("a key or a token has a space or a line break in it"));
            }
            Ok(Some(found))
        }
        (None, None) => Ok(None),
        _ => Err(Error::request("a key and its secret must be given together")),
    }
}

/// The credentials of the first place that has any: the options, a profile that they name, the variables, the
/// usual profile, or a role that Kubernetes gives a token for.
fn find_credentials(supplied: &Supplied<'_>, profile: &Profile) -> Result<Option<Configuration>> {
    let in_options = |name: &str| {
        let short_name = match name {
            "aws_access_key_id" => "key",
            "aws_secret_access_key" => "secret",
            _ => "token",
        };
        supplied.option(&[short_name, name])
    };
    let in_variables = |name: &str| {
        (supplied.variable)(&name.to_uppercase())
            .filter(|_| supplied.option(&["profile"]).is_none())
    };
    let in_profile = |name: &str| profile.get(name);
    for place in [&in_options as &dyn Fn(&str) -> _, &in_variables, &in_profile] {
        if let Some(found) = keys(place)? {
            return Ok(Some(found));
        }
    }
    let token_file = (supplied.variable)("AWS_WEB_IDENTITY_TOKEN_FILE");
    let role = token_file.zip((supplied.variable)("AWS_ROLE_ARN"));
    Ok(role.map(|(file, role)| vec![("web_identity_token_file", file), ("role_arn", role)]))
}

/// Where a container's own service of credentials is, which counts as instance metadata.
fn container_service(supplied: &Supplied<'_>) -> Configuration {
    let names = [
        "aws_container_credentials_relative_uri",
        "aws_container_credentials_full_uri",
        "aws_container_authorization_token_file",
    ];
    let setting = |name: &'static str| Some((name, (supplied.variable)(&name.to_uppercase())?));
    names.into_iter().filter_map(setting).collect()
}

pub fn configure(supplied: &Supplied<'_>) -> Result<(Configuration, Credentials)> {
    let named = supplied.option_or_variable(&["profile"], &["AWS_PROFILE"]);
    let profile = Profile::read(supplied, named.as_deref().unwrap_or("default"))?;
    if let Some(name) = named.filter(|_| !profile.exists()) {
        return Err(Error::request(format!("there is no AWS profile '{}'", printable(name))));
    }

    let mut configuration = Vec::new();
    let region = supplied
        .option_or_variable(&["region_name", "region"], &["AWS_REGION", "AWS_DEFAULT_REGION"])
        .or_else(|| profile.get("region"));
    if let Some(region) = region {
        if !is_region(&region) {
            return Err(Error::request("a region has only letters, digits and dashes"));
        }
        configuration.push(("region", region));
    }
    let endpoint = supplied
        .option_or_variable(&["endpoint_url"], &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"])
        .or_else(|| profile.get("endpoint_url"));
    // TLS guards a body already, so hashing it for the signature would only cost time.
    let has_tls = endpoint.as_ref().is_none_or(|endpoint| endpoint.starts_with("https"));
    configuration.push(("unsigned_payload", has_tls.to_string()));
    if let Some(endpoint) = endpoint {
        configuration.push(("endpoint", checked_endpoint(endpoint)?));
    }
    configuration.push(("request_payer", supplied.is_on("requester_pays")?.to_string()));

    if supplied.wants_no_signature()? {
        return Ok((configuration, Credentials::Anonymous));
    }
    if let Some(found) = find_credentials(supplied, &profile)? {
        configuration.extend(found);
        return Ok((configuration, Credentials::Given));
    }
    let credentials = supplied.without_credentials()?;
    if credentials == Credentials::InstanceMetadata {
        configuration.extend(container_service(supplied));
    }
    Ok((configuration, credentials))
}

/// Whether `name` can be that of a region, which becomes part of a host's name.
pub fn is_region(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_')
}
