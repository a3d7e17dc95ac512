//! A password that is not in the connection string, and is fetched for each new connection.

use std::path::PathBuf;
use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};

use crate::credentials::{Aws, Reloaded, SecretCommand, in_background, password_in, secret_file};
use crate::model::error::Result;

#[derive(Debug)]
pub enum PasswordSource {
    File(Reloaded<SecretString>),
    Command(SecretCommand),
    /// The token of RDS and Aurora.
    AwsIam(Aws),
}

impl PasswordSource {
    pub fn file(path: PathBuf) -> Result<Self> {
        secret_file(path).map(Self::File)
    }

    pub(super) fn flag(&self) -> &'static str {
        match self {
            Self::File(_) => "--database-password-file",
            Self::Command(command) => command.flag,
            Self::AwsIam(_) => "--database-auth",
        }
    }

    pub(super) fn is_aws_iam(&self) -> bool {
        matches!(self, Self::AwsIam(_))
    }

    pub(super) async fn fetch(
        self: &Arc<Self>,
        host: &str,
        port: u16,
        user: &str,
    ) -> Result<SecretString> {
        let (source, host, user) = (Arc::clone(self), host.to_ascii_lowercase(), user.to_owned());
        in_background(async move {
            match &*source {
                Self::File(password) => Ok((*password.newest()).clone()),
                Self::Command(command) => {
                    password_in(command.run().await?.expose_secret(), command.flag)
                }
                Self::AwsIam(aws) => aws.rds_password(&host, port, &user).await,
            }
        })
        .await
    }
}
