//! The flags with which walpost logs in to a schema registry. Unlike the registry's URL, they are not recorded.

use std::path::PathBuf;

use clap::Args;
use reqwest::header::{HeaderName, HeaderValue};

use crate::credentials::SecretCommand;
use crate::model::error::Result;
use crate::registry::{LoginMethod, LoginSecret, RegistryLogin, TlsFiles};

#[derive(Args)]
#[command(next_help_heading = "Schema registry")]
pub struct RegistryFlags {
    /// Log in to the registry with the USER:PASSWORD in this file, which is read again when it changes.
    #[arg(long, env = "WALPOST_SCHEMA_REGISTRY_LOGIN_FILE", value_name = "FILE")]
    #[arg(group = "registry_secret")]
    schema_registry_login_file: Option<PathBuf>,
    /// Log in to the registry with the USER:PASSWORD that this shell command prints.
    ///
    /// The command has 20 seconds, and its output is never logged. It runs again after five minutes,
    /// and when the registry refuses the login.
    #[arg(long, env = "WALPOST_SCHEMA_REGISTRY_LOGIN_COMMAND", hide_env_values = true)]
    #[arg(value_name = "COMMAND", group = "registry_secret")]
    schema_registry_login_command: Option<String>,
    /// Log in to the registry with the bearer token in this file, which is read again when it changes.
    #[arg(long, env = "WALPOST_SCHEMA_REGISTRY_TOKEN_FILE", value_name = "FILE")]
    #[arg(group = "registry_secret")]
    schema_registry_token_file: Option<PathBuf>,
    /// Log in to the registry with the bearer token that this shell command prints.
    ///
    /// It runs as --schema-registry-login-command does.
    #[arg(long, env = "WALPOST_SCHEMA_REGISTRY_TOKEN_COMMAND", hide_env_values = true)]
    #[arg(value_name = "COMMAND", group = "registry_secret")]
    schema_registry_token_command: Option<String>,
    /// Name this cluster of Confluent Cloud, such as lsrc-abc123, beside a bearer token.
    #[arg(long, env = "WALPOST_SCHEMA_REGISTRY_CLUSTER", value_name = "ID")]
    schema_registry_cluster: Option<HeaderValue>,
    /// Name this identity pool of Confluent Cloud beside a bearer token.
    #[arg(long, env = "WALPOST_SCHEMA_REGISTRY_IDENTITY_POOL", value_name = "ID")]
    schema_registry_identity_pool: Option<HeaderValue>,
    /// Trust only the authorities in this PEM file to sign the registry's certificate.
    ///
    /// It is read again when it changes, and so are the next two files.
    #[arg(long, env = "WALPOST_SCHEMA_REGISTRY_CA", value_name = "FILE")]
    schema_registry_ca: Option<PathBuf>,
    /// Log in to the registry with the client certificate in this PEM file.
    #[arg(long, env = "WALPOST_SCHEMA_REGISTRY_CERTIFICATE", value_name = "FILE")]
    schema_registry_certificate: Option<PathBuf>,
    /// Read the private key of that certificate from this PEM file [default: the certificate's file]
    #[arg(long, env = "WALPOST_SCHEMA_REGISTRY_KEY", value_name = "FILE")]
    #[arg(requires = "schema_registry_certificate")]
    schema_registry_key: Option<PathBuf>,
}

impl RegistryFlags {
    pub fn login(&self) -> Result<RegistryLogin> {
        let secret = |method, file: &Option<PathBuf>, flag, command| {
            let command = SecretCommand::of_flag(flag, command).map(LoginSecret::Command);
            Some((method, file.clone().map(LoginSecret::File).or(command)?))
        };
        let basic = secret(
            LoginMethod::Basic,
            &self.schema_registry_login_file,
            "--schema-registry-login-command",
            &self.schema_registry_login_command,
        );
        let bearer = secret(
            LoginMethod::Bearer,
            &self.schema_registry_token_file,
            "--schema-registry-token-command",
            &self.schema_registry_token_command,
        );
        let headers = [
            ("target-sr-cluster", &self.schema_registry_cluster),
            ("confluent-identity-pool-id", &self.schema_registry_identity_pool),
        ];
        let header =
            |(name, value): (_, &Option<_>)| Some((HeaderName::from_static(name), value.clone()?));
        let tls = TlsFiles {
            authority: self.schema_registry_ca.clone(),
            certificate: self.schema_registry_certificate.clone(),
            key: self.schema_registry_key.clone(),
        };
        RegistryLogin::new(basic.or(bearer), headers.into_iter().filter_map(header).collect(), tls)
    }
}
