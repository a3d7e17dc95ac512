//! The HTTP client with which issuers and schema registries are asked.

use std::error::Error as StdError;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::redirect::Policy;
use reqwest::{Certificate, Client, ClientBuilder, Response};

use crate::model::error::{Error, Result};
use crate::model::text_file;

const TIMEOUT: Duration = Duration::from_secs(8);
const MAX_BODY_BYTES: usize = 1 << 20;
/// The most characters of a server's own words that a message repeats.
const MAX_QUOTED_CHARS: usize = 600;

/// The certificates that a server's must be signed by.
pub enum TrustedRoots {
    System,
    File(PathBuf),
    Pem(String),
}

impl TrustedRoots {
    /// A file is read anew each time.
    pub(super) fn apply(&self, client: ClientBuilder) -> Result<ClientBuilder> {
        let pem = match self {
            Self::System => return Ok(client),
            Self::File(path) => text_file::read_bytes(path)?,
            Self::Pem(text) => text.clone().into(),
        };
        match Certificate::from_pem_bundle(&pem) {
            Ok(roots) if !roots.is_empty() => Ok(client.tls_certs_only(roots)),
            _ => Err(Error::usage("https.ca.location or https.ca.pem has no certificate in PEM")),
        }
    }
}

/// A redirect is not followed, and a request in the clear passes through no proxy, because either would show its
/// secret to another server.
pub fn client(uses_tls: bool) -> ClientBuilder {
    let client = Client::builder().timeout(TIMEOUT).redirect(Policy::none()).user_agent("walpost");
    if uses_tls { client } else { client.no_proxy() }
}

pub async fn body(mut response: Response) -> Result<Vec<u8>, Box<dyn StdError + Send + Sync>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
        if body.len() + chunk.len() > MAX_BODY_BYTES {
            return Err("the answer is larger than 1 MiB".into());
        }
        body.extend(chunk);
    }
    Ok(body)
}

/// An error and its causes, in one line.
pub fn describe(error: &(dyn StdError + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    let mut texts: Vec<_> = causes.map(ToString::to_string).collect();
    texts.dedup_by(|cause, effect| effect.contains(&**cause));
    shorten(&texts.join(": "))
}

pub fn shorten(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(MAX_QUOTED_CHARS).collect()
}
