//! The client for Google Cloud Storage, from the `GOOGLE_…` variables and gcloud's login.

use object_store::ClientConfigKey;
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Key};

use super::cloud::{Client, brief_retries};
use super::http::Connector;
use super::variables::{self, Variables, check_endpoint, check_printable};

/// Where `object_store` looks for what `gcloud auth application-default login` has left.
const LOGIN: &str = ".config/gcloud/application_default_credentials.json";

pub(super) fn client(variables: &Variables, bucket: &str) -> Result<Client, String> {
    let mut builder = GoogleCloudStorageBuilder::new();
    for (name, key, mut value) in variables.known("GOOGLE_") {
        match key {
            Key::BaseUrl => {
                check_endpoint(name, value)?;
                value = value.trim_end_matches('/');
            }
            Key::BearerToken => check_printable(name, value)?,
            _ => {}
        }
        builder = builder.with_config(key, value);
    }
    let get = |key| builder.get_config_value(&key);
    let sources = [
        Key::BearerToken,
        Key::ServiceAccountKey,
        Key::ServiceAccount,
        Key::ApplicationCredentials,
    ];
    // With none of these, the client would call the metadata address.
    if sources.into_iter().all(|key| get(key).is_none()) {
        match variables.in_home(LOGIN).filter(|login| login.exists()) {
            Some(login) => builder = builder.with_application_credentials(login.to_string_lossy()),
            None if variables.allows_metadata() => {}
            None => {
                return Err(variables::no_credentials(
                    "set GOOGLE_APPLICATION_CREDENTIALS, run `gcloud auth application-default login`",
                ));
            }
        }
    }
    let get = |key| builder.get_config_value(&key);
    let endpoint = get(Key::BaseUrl).unwrap_or_else(|| "https://storage.googleapis.com".into());
    let secrets = variables::secrets([Key::BearerToken, Key::ServiceAccountKey].map(get));
    let allow_http = variables::is_plain_http(&endpoint).to_string();
    let builder = builder
        .with_bucket_name(bucket)
        .with_base_url(&endpoint)
        .with_config(Key::Client(ClientConfigKey::AllowHttp), allow_http)
        .with_retry(brief_retries())
        .with_http_connector(Connector::default());
    Client::new(builder.build(), endpoint, secrets)
        .map_err(|why| format!("Google's credentials cannot be read: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_address_is_a_source_of_credentials_only_by_choice() {
        // It is never used, so nothing is sent.
        let refusal = |variables| client(&Variables::of(variables), "bucket").err();
        for none in ["", "GOOGLE_SKIP_SIGNATURE=true", "STEPKEEP_AWS_METADATA=1"] {
            assert!(refusal(none).unwrap().contains("no credentials"), "{none}");
        }
        assert_eq!(refusal("GOOGLE_BEARER_TOKEN=hunter2"), None);
        let missing = refusal("GOOGLE_APPLICATION_CREDENTIALS=/no/such/file");
        assert!(missing.unwrap().contains("cannot be read"));
    }

    #[test]
    fn key_that_cannot_be_parsed_is_not_shown() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path().to_str().unwrap();
        for key in [
            r#""{\"private_key\": \"hunter2\"}""#,
            r#"{"type": "hunter2"}"#,
        ] {
            std::fs::write(path, key).unwrap();
            for (name, value) in [
                ("APPLICATION_CREDENTIALS", path),
                ("APPLICATION_CREDENTIALS", key),
                ("SERVICE_ACCOUNT", path),
                ("SERVICE_ACCOUNT_KEY", key),
            ] {
                let variables = Variables::of(&format!("GOOGLE_{name}={value}"));
                let refusal = client(&variables, "bucket").err().unwrap();
                assert!(!refusal.contains("hunter2"), "{refusal}");
            }
        }
    }
}
