//! How walpost logs in to the registry. Files are read again when they change, and a command runs again when its
//! secret is old or has been refused, so every secret can be rotated.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use openssl::pkey::PKey;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Certificate, Client, Identity, Url};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Mutex;

use crate::credentials::{
    ReadFiles, Reloaded, SecretCommand, Token, http, password_in, secret_file,
};
use crate::model::error::{Class, Error, Result};
use crate::model::text_file;

/// How long a command's secret is used, unless the registry refuses it sooner.
const COMMAND_EVERY: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug)]
pub enum LoginMethod {
    /// The secret is `USER:PASSWORD`, so that both can be rotated at once.
    Basic,
    Bearer,
}

pub enum LoginSecret {
    File(PathBuf),
    Command(SecretCommand),
}

#[derive(Clone, Default)]
pub struct TlsFiles {
    pub authority: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    /// Without it, the key is in the certificate's file.
    pub key: Option<PathBuf>,
}

enum Source {
    File(Reloaded<SecretString>),
    /// With what it last printed, and when.
    Command(SecretCommand, Mutex<Option<(SecretString, Instant)>>),
}

/// Its clones share the secrets that it has read.
#[derive(Clone)]
pub struct RegistryLogin(Arc<Shared>);

struct Shared {
    secret: Option<(LoginMethod, Source)>,
    headers: HeaderMap,
    tls: TlsFiles,
}

/// The HTTP clients for one registry.
pub(super) struct Clients {
    plain: Client,
    tls: Reloaded<Client>,
}

impl RegistryLogin {
    /// `headers` go with every request.
    pub fn new(
        secret: Option<(LoginMethod, LoginSecret)>,
        headers: HeaderMap,
        tls: TlsFiles,
    ) -> Result<Self> {
        let source = |(method, secret)| match secret {
            LoginSecret::File(path) => Ok((method, Source::File(secret_file(path)?))),
            LoginSecret::Command(it) => {
                Ok::<_, Error>((method, Source::Command(it, Mutex::default())))
            }
        };
        Ok(Self(Arc::new(Shared { secret: secret.map(source).transpose()?, headers, tls })))
    }

    pub(super) fn clients(&self) -> Result<Clients> {
        let tls = self.0.tls.clone();
        Ok(Clients {
            plain: http::client(false).build().map_err(no_client)?,
            tls: Reloaded::new(move |files| tls.client(files))?,
        })
    }

    /// The headers for a request. `refused` are those of a request that the registry has just refused.
    pub(super) async fn headers(&self, refused: Option<&HeaderMap>) -> Result<HeaderMap> {
        let Some((method, source)) = &self.0.secret else { return Ok(self.0.headers.clone()) };
        let with = |secret: &SecretString| {
            let mut headers = self.0.headers.clone();
            headers.insert(AUTHORIZATION, method.authorization(secret.expose_secret())?);
            Ok(headers)
        };
        match source {
            Source::File(secret) => with(&secret.newest()),
            Source::Command(command, last) => {
                let mut last = last.lock().await;
                let recent = last.as_ref().filter(|(_, at)| at.elapsed() < COMMAND_EVERY);
                match recent.and_then(|(secret, _)| with(secret).ok()) {
                    Some(headers) if Some(&headers) != refused => Ok(headers),
                    _ => {
                        let secret =
                            password_in(command.run().await?.expose_secret(), command.flag)?;
                        with(&last.insert((secret, Instant::now())).0)
                    }
                }
            }
        }
    }
}

impl LoginMethod {
    fn authorization(self, secret: &str) -> Result<HeaderValue> {
        let text = match self {
            Self::Basic if secret.contains(':') => {
                format!("Basic {}", BASE64_STANDARD.encode(secret))
            }
            Self::Basic => {
                return Err(Error::new(
                    Class::Login,
                    "the login for the schema registry has no colon",
                )
                .next("write it as USER:PASSWORD"));
            }
            Self::Bearer => {
                let token = Token::parse(secret, "the schema registry's file or command")?;
                format!("Bearer {}", token.text.expose_secret())
            }
        };
        let mut value = HeaderValue::try_from(text).map_err(|it| Error::usage(it.to_string()))?;
        value.set_sensitive(true);
        Ok(value)
    }
}

impl Clients {
    pub fn for_url(&self, url: &Url) -> Client {
        if url.scheme() == "https" { (*self.tls.newest()).clone() } else { self.plain.clone() }
    }
}

impl TlsFiles {
    fn client(&self, files: &mut ReadFiles) -> Result<Client> {
        let mut read = |path: &Path| {
            files.add(path);
            text_file::read_bytes(path)
        };
        let lacks = |path: &Path, what| Error::usage(format!("{} has no {what}", path.display()));
        let mut client = http::client(true);
        if let Some(path) = &self.authority {
            let roots = Certificate::from_pem_bundle(&read(path)?).ok().filter(|it| !it.is_empty());
            client = client.tls_certs_only(roots.ok_or_else(|| lacks(path, "certificate in PEM"))?);
        }
        if let Some(path) = &self.certificate {
            let (certificate, key_path) = (read(path)?, self.key.as_ref().unwrap_or(path));
            // The empty passphrase keeps OpenSSL from asking for one on the terminal.
            let key = PKey::private_key_from_pem_passphrase(&read(key_path)?, b"")
                .and_then(|key| key.private_key_to_pem_pkcs8())
                .map_err(|_| lacks(key_path, "private key in PEM that needs no passphrase"))?;
            let identity = Identity::from_pkcs8_pem(&certificate, &key);
            client = client.identity(identity.map_err(|_| lacks(path, "certificate in PEM"))?);
        }
        client.build().map_err(no_client)
    }
}

fn no_client(error: reqwest::Error) -> Error {
    Error::usage(format!("cannot set up TLS for the schema registry: {}", http::describe(&error)))
        .next("check that --schema-registry-key is the key of --schema-registry-certificate")
}
