//! The client for Azure Blob Storage, from the `AZURE_…` variables.

use object_store::azure::{AzureConfigKey as Key, MicrosoftAzureBuilder};

use super::cloud::{Client, brief_retries};
use super::http::Connector;
use super::variables::{self, Variables, check_endpoint, check_printable};

const CONNECTION: &str = "AZURE_STORAGE_CONNECTION_STRING";

/// `object_store`'s sources of credentials that a variable names, best first.
const SOURCES: [(&str, &[Key]); 5] = [
    ("bearer_token", &[Key::Token]),
    ("access_key", &[Key::AccessKey]),
    ("sas_token", &[Key::SasKey]),
    (
        "workload_identity",
        &[Key::ClientId, Key::AuthorityId, Key::FederatedTokenFile],
    ),
    (
        "client_secret",
        &[Key::ClientId, Key::AuthorityId, Key::ClientSecret],
    ),
];

pub(super) fn client(variables: &Variables, container: &str) -> Result<Client, String> {
    let mut builder = MicrosoftAzureBuilder::new();
    for (name, key, value) in settings(variables) {
        match key {
            Key::Endpoint | Key::AuthorityHost => check_endpoint(name, value)?,
            Key::AccountName | Key::AuthorityId | Key::Token => check_printable(name, value)?,
            _ => {}
        }
        builder = builder.with_config(key, value);
    }
    let get = |key: &Key| builder.get_config_value(key);
    let is_given = |(_, keys): &&(_, &[Key])| keys.iter().all(|key| get(key).is_some());
    // Named, since the client's own choice would end at the metadata address.
    let source = match SOURCES.iter().find(is_given) {
        Some((source, _)) => source,
        None if variables.is_on("AZURE_USE_AZURE_CLI") => "azure_cli",
        None if variables.allows_metadata() => "managed_identity",
        None => {
            return Err(variables::no_credentials(&format!(
                "set {CONNECTION}, AZURE_STORAGE_KEY, or AZURE_USE_AZURE_CLI=1 after `az login`"
            )));
        }
    };
    // A signature's connection string has only the endpoint, and the name is then not used.
    let unnamed = get(&Key::Endpoint).filter(|_| source == "sas_token");
    let account = get(&Key::AccountName).or(unnamed);
    let account = account.ok_or("AZURE_STORAGE_ACCOUNT is not set")?;
    let suffix = connection(variables, "EndpointSuffix").unwrap_or("core.windows.net");
    let endpoint = get(&Key::Endpoint).unwrap_or(format!("https://{account}.blob.{suffix}"));
    let endpoint = endpoint.trim_end_matches('/').to_owned();
    check_endpoint("the account's endpoint", &endpoint)?;
    let secrets = [
        Key::Token,
        Key::AccessKey,
        Key::SasKey,
        Key::ClientSecret,
        Key::FederatedTokenFile,
    ];
    let secrets = variables::secrets(secrets.iter().map(get));
    let builder = builder
        .with_account(account)
        .with_container_name(container)
        .with_endpoint(endpoint.clone())
        .with_use_emulator(false)
        .with_config(Key::CredentialType, source)
        .with_allow_http(variables::is_plain_http(&endpoint))
        .with_retry(brief_retries())
        .with_http_connector(Connector::default());
    Client::new(builder.build(), endpoint, secrets)
        .map_err(|why| format!("Azure's credentials cannot be read: {why}"))
}

/// The names that `object_store` knows, and then those of Azure's own tools, which win.
fn settings(variables: &Variables) -> Vec<(&str, Key, &str)> {
    let mut all = variables.known("AZURE_");
    for (name, key) in [
        ("AZURE_STORAGE_ACCOUNT", Key::AccountName),
        ("AZURE_STORAGE_KEY", Key::AccessKey),
    ] {
        all.extend(variables.get(name).map(|value| (name, key, value)));
    }
    for (field, key) in [
        ("AccountName", Key::AccountName),
        ("AccountKey", Key::AccessKey),
        ("SharedAccessSignature", Key::SasKey),
        ("BlobEndpoint", Key::Endpoint),
    ] {
        all.extend(connection(variables, field).map(|value| (CONNECTION, key, value)));
    }
    all
}

fn connection<'a>(variables: &'a Variables, field: &str) -> Option<&'a str> {
    let pairs = variables.get(CONNECTION)?.split(';');
    let mut pairs = pairs.filter_map(|pair| pair.trim().split_once('='));
    pairs.find_map(|(name, value)| name.eq_ignore_ascii_case(field).then_some(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// It is never used, so nothing is sent.
    fn settings(variables: &str) -> Result<Client, String> {
        let variables = format!("AZURE_STORAGE_ACCOUNT=me,{variables}");
        client(&Variables::of(&variables), "container")
    }

    #[test]
    fn metadata_address_is_a_source_of_credentials_only_by_choice() {
        for none in [
            "",
            "AZURE_CLIENT_ID=a,AZURE_TENANT_ID=b",
            "AZURE_CREDENTIAL_TYPE=managed_identity",
            "STEPKEEP_AWS_METADATA=1",
        ] {
            let refusal = settings(none).err().unwrap();
            assert!(refusal.contains("no credentials"), "{none}");
        }
        assert!(settings("STEPKEEP_CLOUD_METADATA=1").is_ok());
    }

    #[test]
    fn no_byte_of_a_malformed_key_is_shown() {
        let refusal = |key| settings(&format!("AZURE_STORAGE_KEY={key}")).err().unwrap();
        assert_eq!(refusal("hunter2!"), refusal("hun?ter2"));
    }

    #[test]
    fn connection_string_names_the_account_and_its_key() {
        let fields = "AccountName=you;AccountKey=aHVudGVyMg==;EndpointSuffix=cloud.test";
        let client = settings(&format!("{CONNECTION}={fields}")).unwrap();
        assert_eq!(client.endpoint, "https://you.blob.cloud.test");
        assert_eq!(client.secrets.0, ["aHVudGVyMg=="]);
    }
}
