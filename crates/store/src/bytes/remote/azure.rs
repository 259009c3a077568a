//! The address of an Azure storage account and the credentials for it, found as adlfs finds them.

use einstream_tensor::{Error, Result};

use super::settings::{Configuration, Credentials, Supplied, checked_endpoint};

pub const OPTIONS: &[&str] = &[
    "account_name",
    "account_key",
    "sas_token",
    "connection_string",
    "tenant_id",
    "client_id",
    "client_secret",
];

/// The options that prove who the user is. If one is given, no variable stands in for another.
const SECRETS: [&str; 4] = ["account_key", "sas_token", "connection_string", "client_secret"];

pub fn configure(supplied: &Supplied<'_>) -> Result<(Configuration, Credentials)> {
    // A setting is an option, or the variable of the same name with either prefix.
    let any_setting = |name: &str| {
        let variables =
            ["AZURE_STORAGE_", "AZURE_"].map(|prefix| prefix.to_owned() + &name.to_uppercase());
        supplied.option_or_variable(&[name], &variables.each_ref().map(String::as_str))
    };
    let is_secret_given = supplied.option(&SECRETS).is_some();
    let setting = |name: &str| {
        if is_secret_given && SECRETS.contains(&name) {
            supplied.option(&[name])
        } else {
            any_setting(name)
        }
    };
    let field = |name: &str| field_of(&setting("connection_string")?, name);
    let either = |name: &str, field_name: &str| {
        supplied.option(&[name]).or_else(|| field(field_name)).or_else(|| setting(name))
    };

    // A connection string whose secret is overruled may still name the account.
    let account = either("account_name", "AccountName")
        .or_else(|| field_of(&any_setting("connection_string")?, "AccountName"));
    let Some(account) = account else {
        return Err(Error::request("Azure needs the storage option account_name"));
    };
    let mut configuration = vec![("account_name", account)];
    if let Some(endpoint) = either("endpoint_url", "BlobEndpoint") {
        configuration.push(("endpoint", checked_endpoint(endpoint)?));
    }
    if supplied.wants_no_signature()? {
        return Ok((configuration, Credentials::Anonymous));
    }

    // The kind is always named. Left to choose, the library would end at the instance-metadata service.
    let principal =
        ["tenant_id", "client_id", "client_secret"].map(|name| Some((name, setting(name)?)));
    let kind = if let Some(key) = either("account_key", "AccountKey") {
        configuration.push(("account_key", key));
        "access_key"
    } else if let Some(token) = either("sas_token", "SharedAccessSignature") {
        configuration.push(("sas_token", token));
        "sas_token"
    } else if principal.iter().all(Option::is_some) {
        configuration.extend(principal.into_iter().flatten());
        "client_secret"
    } else if supplied.without_credentials()? == Credentials::InstanceMetadata {
        configuration.extend(setting("client_id").map(|identity| ("client_id", identity)));
        configuration.push(("credential_type", "managed_identity".into()));
        return Ok((configuration, Credentials::InstanceMetadata));
    } else {
        return Ok((configuration, Credentials::Anonymous));
    };
    configuration.push(("credential_type", kind.into()));
    Ok((configuration, Credentials::Given))
}

/// The value of the field `name` in a connection string.
fn field_of(connection: &str, name: &str) -> Option<String> {
    let mut fields = connection.split(';').filter_map(|field| field.split_once('='));
    fields.find(|(known, _)| *known == name).map(|(_, value)| value.to_owned())
}
