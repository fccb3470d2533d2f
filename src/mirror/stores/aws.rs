//! The client for S3, from the usual AWS variables and the profile.

use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::aws_cli::ExportedCredentials;
use super::aws_profile::Profile;
use super::cloud::{Client, brief_retries};
use super::http::Connector;
use super::variables::{self, Variables, check_endpoint, check_printable};
use crate::events;

/// The error says what is wrong, and shows no value.
pub(super) fn client(variables: &Variables, bucket: &str) -> Result<Client, String> {
    let mut builder = AmazonS3Builder::new();
    for (name, key, value) in variables.known("AWS_") {
        check(name, key, value)?;
        builder = builder.with_config(key, value);
    }
    let mut bundle = variables.get("AWS_CA_BUNDLE").map(str::to_owned);
    let allows_metadata = variables.allows_metadata() || variables.is_on("STEPKEEP_AWS_METADATA");
    if let Some(profile) = profile_in_use(variables, &builder, allows_metadata)? {
        builder = with_profile(builder, &profile, variables)?
            .with_credentials(Arc::new(ExportedCredentials::new(allows_metadata)));
        bundle = bundle.or(profile.get("ca_bundle"));
    }
    let (builder, endpoint) = with_bucket(builder, bucket);
    let secrets = [
        Key::AccessKeyId,
        Key::SecretAccessKey,
        Key::Token,
        // A token is sometimes given in place of its file.
        Key::WebIdentityTokenFile,
        Key::ContainerAuthorizationTokenFile,
    ];
    let secrets = variables::secrets(secrets.map(|key| builder.get_config_value(&key)));
    let certificates = bundle.map(certificates).unwrap_or_default();
    let builder = builder
        .with_allow_http(variables::is_plain_http(&endpoint))
        .with_retry(brief_retries())
        .with_http_connector(Connector { certificates });
    Client::new(builder.build(), endpoint, secrets)
}

/// Refuses the values on which the client would panic.
fn check(name: &str, key: Key, value: &str) -> Result<(), String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    match key {
        Key::Endpoint | Key::S3Endpoint => check_endpoint(name, value),
        Key::Region | Key::DefaultRegion if !value.chars().all(is_plain) => {
            Err(format!("{name} must be like us-east-1"))
        }
        Key::AccessKeyId | Key::Token => check_printable(name, value),
        _ => Ok(()),
    }
}

/// The profile, if it is the source of the credentials. With no source at all the client would call
/// the metadata address, so that is refused unless it is allowed.
fn profile_in_use(
    variables: &Variables,
    builder: &AmazonS3Builder,
    allows_metadata: bool,
) -> Result<Option<Profile>, String> {
    let has = |key| builder.get_config_value(&key).is_some();
    let named = (has(Key::WebIdentityTokenFile) && has(Key::RoleArn))
        || has(Key::ContainerCredentialsRelativeUri)
        || (has(Key::ContainerCredentialsFullUri) && has(Key::ContainerAuthorizationTokenFile));
    match (has(Key::AccessKeyId), has(Key::SecretAccessKey)) {
        (true, false) => Err("AWS_ACCESS_KEY_ID is set, and AWS_SECRET_ACCESS_KEY is not".into()),
        (false, true) => Err("AWS_SECRET_ACCESS_KEY is set, and AWS_ACCESS_KEY_ID is not".into()),
        (true, true) => Ok(None),
        _ if named => Ok(None),
        // Who asks for the machine's role and names no profile with credentials means that role.
        _ if allows_metadata => {
            let profile = Profile::find(variables).ok();
            Ok(profile.filter(|p| p.is_chosen && p.names_credentials()))
        }
        _ => Profile::find(variables).map(Some).map_err(|why| {
            let advice = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE";
            variables::no_credentials(&format!("{why}; {advice}"))
        }),
    }
}

/// A profile's keys belong to its server. Variables come first, as for the AWS CLI.
fn with_profile(
    mut builder: AmazonS3Builder,
    profile: &Profile,
    variables: &Variables,
) -> Result<AmazonS3Builder, String> {
    for (name, key, value) in [
        ("region", Key::Region, profile.get("region")),
        ("endpoint_url", Key::Endpoint, profile.endpoint()),
    ] {
        if let Some(value) = value.filter(|_| builder.get_config_value(&key).is_none()) {
            check(&format!("the profile's {name}"), key, &value)?;
            builder = builder.with_config(key, value);
        }
    }
    let is_virtual = profile.get("s3.addressing_style").as_deref() == Some("virtual");
    if is_virtual && variables.get("AWS_VIRTUAL_HOSTED_STYLE_REQUEST").is_none() {
        builder = builder.with_virtual_hosted_style_request(true);
    }
    Ok(builder)
}

/// Names the bucket to the builder, and returns it with the server's URL. In the virtual-hosted
/// style, `object_store` takes an endpoint to have the bucket's name already, where AWS's own tools
/// put it in front.
fn with_bucket(builder: AmazonS3Builder, bucket: &str) -> (AmazonS3Builder, String) {
    let builder = builder.with_bucket_name(bucket);
    let get = |key| builder.get_config_value(&key);
    let Some(endpoint) = get(Key::S3Endpoint).or(get(Key::Endpoint)) else {
        let region = get(Key::Region).unwrap_or_else(|| "us-east-1".into());
        return (builder, format!("https://s3.{region}.amazonaws.com"));
    };
    let style = get(Key::VirtualHostedStyleRequest).unwrap_or_default();
    let is_virtual = ["1", "true", "on", "yes", "y"].contains(&&*style.to_lowercase());
    let url = endpoint.parse::<reqwest::Url>().ok();
    let Some(url) = url.filter(|url| is_virtual && url.path() == "/") else {
        return (builder, endpoint);
    };
    let named = match url.domain() {
        // No name can be put in front of an IP address.
        None => return (builder.with_virtual_hosted_style_request(false), endpoint),
        Some(host) if host.starts_with(&format!("{bucket}.")) => endpoint,
        Some(_) => endpoint.replacen("://", &format!("://{bucket}."), 1),
    };
    let named = named.trim_end_matches('/').to_owned();
    (builder.with_config(Key::S3Endpoint, &named), named)
}

fn certificates(bundle: String) -> Vec<CertificateDer<'static>> {
    let read = CertificateDer::pem_file_iter(&bundle).and_then(Iterator::collect);
    let mut read: Vec<_> = read.unwrap_or_default();
    // One that cannot be parsed would make the verifier refuse them all.
    read.retain(|one| rustls::RootCertStore::empty().add(one.clone()).is_ok());
    if read.is_empty() {
        events::warn(&format!(
            "no certificate can be read from the CA bundle {bundle}, so only the system's are trusted"
        ));
    }
    read
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: &str = "AWS_ACCESS_KEY_ID=someone\n,AWS_SECRET_ACCESS_KEY=hunter2";

    /// It is never used, so nothing is sent.
    fn settings(variables: &str) -> Result<Client, String> {
        client(&Variables::of(variables), "bucket")
    }

    #[test]
    fn metadata_address_is_a_source_of_credentials_only_by_choice() {
        for none in [
            "",
            "AWS_ACCESS_KEY_ID=,AWS_SECRET_ACCESS_KEY= ",
            "AWS_PROFILE=work,AWS_ROLE_ARN=a,AWS_CONTAINER_CREDENTIALS_FULL_URI=b",
            "STEPKEEP_AWS_METADATA=0,STEPKEEP_CLOUD_METADATA=0",
            "ACCESS_KEY_ID=a,SECRET_ACCESS_KEY=b",
        ] {
            assert!(
                settings(none).err().unwrap().contains("no credentials"),
                "{none}"
            );
        }
        for some in [
            KEYS,
            "STEPKEEP_AWS_METADATA=1",
            "STEPKEEP_CLOUD_METADATA=1",
            "AWS_ROLE_ARN=a,AWS_WEB_IDENTITY_TOKEN_FILE=b",
        ] {
            assert!(settings(some).is_ok(), "{some}");
        }
        assert_eq!(settings(KEYS).unwrap().secrets.0, ["someone", "hunter2"]);
    }

    #[test]
    fn machines_role_gives_way_only_to_a_profile_that_names_credentials() {
        let home = tempfile::tempdir().unwrap();
        let config = "[profile plain]\nregion = a\n[profile sso]\nsso_session = b\n\
            [profile role]\nrole_arn = c\n[profile keys]\naws_access_key_id = d\n";
        std::fs::write(home.path().join("config"), config).unwrap();
        let is_used = |name| {
            let home = home.path().display();
            let variables = format!("AWS_CONFIG_FILE={home}/config,AWS_PROFILE={name}");
            let profile = profile_in_use(&Variables::of(&variables), &AmazonS3Builder::new(), true);
            profile.unwrap().is_some()
        };
        let used = ["plain", "sso", "role", "keys"].map(is_used);
        assert_eq!(used, [false, true, true, true]);
    }

    #[test]
    fn bad_value_is_refused_by_its_name_alone() {
        for (name, value) in [
            ("AWS_ENDPOINT_URL", "localhost:9000"),
            ("AWS_ENDPOINT_URL_S3", "http://me:hunter2@localhost"),
            ("AWS_REGION", "hunter2/"),
            ("AWS_SESSION_TOKEN", "hunter2\nmore"),
        ] {
            let message = settings(&format!("{KEYS},{name}={value}")).err().unwrap();
            assert!(
                message.starts_with(name) && !message.contains("hunter2"),
                "{message}"
            );
        }
    }

    #[test]
    fn virtual_hosted_endpoint_names_the_bucket_once() {
        for (given, used) in [
            ("https://store.test/", "https://bucket.store.test"),
            ("https://bucket.store.test", "https://bucket.store.test"),
            ("https://store.test/bucket", "https://store.test/bucket"),
            ("http://127.0.0.1:9000", "http://127.0.0.1:9000"),
        ] {
            let style = "AWS_VIRTUAL_HOSTED_STYLE_REQUEST=true";
            let client = settings(&format!("{KEYS},{style},AWS_ENDPOINT_URL={given}"));
            assert_eq!(client.unwrap().endpoint, used);
        }
    }
}
