//! Reads the endpoint, the region and the credentials from the `AWS_*` variables.

use std::env;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use reqwest::Url;
use tutti_sdk::{Code, Error, Result};

use crate::config::{Config, check_region, parse_endpoint};

/// In order of precedence.
const ENDPOINT_VARIABLES: [&str; 3] = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
const REGION_VARIABLES: [&str; 2] = ["AWS_REGION", "AWS_DEFAULT_REGION"];

/// The variables as they were when the runtime was built. It holds secrets, so it has no `Debug`.
pub(crate) struct Environment {
    builder: AmazonS3Builder,
    /// `None` for Amazon's own.
    endpoint: Option<Url>,
    region: String,
    pub(crate) credentials: Credentials,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Credentials {
    /// Requests are not signed, or the variables hold the keys.
    Ready,
    /// A service gives temporary keys, as for a Kubernetes service account or an EC2 instance.
    Fetched,
    /// There are no keys, and the instance metadata service may not be asked for any.
    Missing,
}

/// A variable's value. An empty one counts as unset, as it does for Amazon's tools.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Environment {
    pub(crate) fn read(config: &Config) -> Result<Self> {
        let first = |names: &[&'static str]| names.iter().find_map(|&it| Some((it, variable(it)?)));
        let endpoint = config.endpoint.clone().map(|text| ("endpoint", text));
        let endpoint = endpoint.or_else(|| first(&ENDPOINT_VARIABLES));
        let endpoint = endpoint.map(|(name, text)| parse_endpoint(&text).map_err(invalid(name)));
        let region = config.region.clone().map(|text| ("region", text));
        let region = match region.or_else(|| first(&REGION_VARIABLES)) {
            Some((name, text)) => check_region(&text).map(|()| text).map_err(invalid(name))?,
            None => "us-east-1".into(),
        };
        let builder = builder_from_variables()?.with_region(&region);
        let credentials = find_credentials(&builder)?;
        Ok(Self { builder, endpoint: endpoint.transpose()?, region, credentials })
    }

    /// The scheme, host and port of the server, for messages.
    pub(crate) fn server(&self) -> String {
        match &self.endpoint {
            Some(url) => url.origin().ascii_serialization(),
            None => format!("https://s3.{}.amazonaws.com", self.region),
        }
    }

    pub(crate) fn builder(&self, bucket: &str) -> Result<AmazonS3Builder> {
        let builder = self.builder.clone().with_bucket_name(bucket);
        let Some(mut url) = self.endpoint.clone() else { return Ok(builder) };
        // In this style `object_store` ignores the bucket, and expects it in the endpoint's host.
        if is_on(&builder, Key::VirtualHostedStyleRequest) {
            let host = format!("{bucket}.{}", url.host_str().unwrap_or_default());
            url.set_host(Some(&host)).map_err(|_| {
                invalid("AWS_VIRTUAL_HOSTED_STYLE_REQUEST")(
                    "needs an endpoint with a DNS name; unset it",
                )
            })?;
        }
        Ok(builder.with_endpoint(url.as_str().trim_end_matches('/')))
    }
}

fn builder_from_variables() -> Result<AmazonS3Builder> {
    // Signing a body would hash all of it with SHA-256, which is slower than a fast network.
    let mut builder = AmazonS3Builder::new().with_unsigned_payload(true);
    for name in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        let key = name.starts_with("AWS_").then(|| name.to_ascii_lowercase().parse().ok());
        let (Some(Some(key)), Some(value)) = (key, variable(&name)) else { continue };
        match key {
            Key::Endpoint | Key::S3Endpoint | Key::Client(_) => {}
            Key::AccessKeyId | Key::SecretAccessKey | Key::Token
                if value.contains(char::is_control) =>
            {
                return Err(invalid(&name)(
                    "has a line break or another control character; remove it",
                ));
            }
            _ => builder = builder.with_config(key, value),
        }
    }
    // A plain DELETE works on every server, and its failure has a status.
    Ok(builder.with_disable_bulk_delete(true))
}

fn find_credentials(builder: &AmazonS3Builder) -> Result<Credentials> {
    let has = |key| builder.get_config_value(&key).is_some();
    let has_service = has(Key::WebIdentityTokenFile) && has(Key::RoleArn)
        || has(Key::ContainerCredentialsRelativeUri)
        || has(Key::ContainerCredentialsFullUri) && has(Key::ContainerAuthorizationTokenFile);
    let is_metadata_off = variable("AWS_EC2_METADATA_DISABLED").is_some_and(|it| is_true(&it));
    match (has(Key::AccessKeyId), has(Key::SecretAccessKey)) {
        (true, true) => Ok(Credentials::Ready),
        (true, false) => {
            Err(invalid("AWS_ACCESS_KEY_ID")("is set alone; set AWS_SECRET_ACCESS_KEY too"))
        }
        (false, true) => {
            Err(invalid("AWS_SECRET_ACCESS_KEY")("is set alone; set AWS_ACCESS_KEY_ID too"))
        }
        _ if is_on(builder, Key::SkipSignature) => Ok(Credentials::Ready),
        // The library would use the instance's role instead, which is another identity.
        _ if !has_service && has(Key::ContainerCredentialsFullUri) => {
            Err(invalid("AWS_CONTAINER_CREDENTIALS_FULL_URI")(
                "is set alone; set AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE too",
            ))
        }
        _ if is_metadata_off && !has_service => Ok(Credentials::Missing),
        _ => Ok(Credentials::Fetched),
    }
}

fn is_on(builder: &AmazonS3Builder, key: Key) -> bool {
    builder.get_config_value(&key).is_some_and(|value| is_true(&value))
}

/// The spellings that `object_store` accepts.
fn is_true(value: &str) -> bool {
    matches!(&*value.to_ascii_lowercase(), "1" | "true" | "on" | "yes" | "y")
}

fn invalid(name: &str) -> impl Fn(&str) -> Error {
    move |cause| Code::InvalidArgument.error(format!("{name} {cause}"))
}

#[test]
fn a_virtual_host_is_that_of_the_named_bucket() {
    let endpoint_for = |endpoint: &str| {
        let environment = Environment {
            builder: AmazonS3Builder::new().with_virtual_hosted_style_request(true),
            endpoint: endpoint.parse().ok(),
            region: String::new(),
            credentials: Credentials::Missing,
        };
        environment.builder("s3").map(|builder| builder.get_config_value(&Key::Endpoint))
    };
    assert_eq!(endpoint_for("https://s3.test:9000/"), Ok(Some("https://s3.s3.test:9000".into())));
    assert_eq!(endpoint_for("http://127.0.0.1").unwrap_err().code(), Code::InvalidArgument);
}
