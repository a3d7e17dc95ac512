//! Fetches a schema with all that it refers to, and compiles it.

use std::error::Error as StdError;

use reqwest::header::{ACCEPT, HeaderMap};
use reqwest::{StatusCode, Url};

use super::answer::{self, NoSchema, Reference, RegisteredSchema, registry_error};
use super::login::{Clients, RegistryLogin};
use crate::credentials::http;
use crate::model::error::{Class, Result};
use crate::source::encoding::{Schema, SchemaFormat, SchemaText};

/// The limits for one schema together with its references.
const MOST_REFERENCES: usize = 200;
const MAX_TEXT_BYTES: usize = 2 << 20;

#[derive(Clone, Debug)]
pub(super) enum Wanted {
    /// A subject's version, or else its latest.
    Subject(String, Option<u32>),
    Id(u32),
}

#[derive(Clone, Debug)]
pub(super) struct FetchedSchema {
    pub id: u32,
    pub version: Option<u32>,
    pub schema: Schema,
    /// The size of its text and of its references' texts.
    pub text_bytes: usize,
}

pub(super) struct RegistryClient {
    /// They are tried in this order.
    urls: Vec<Url>,
    login: RegistryLogin,
    clients: Clients,
}

impl Wanted {
    pub fn describe(&self) -> String {
        match self {
            Self::Subject(subject, None) => format!("subject {subject:?}"),
            Self::Subject(subject, Some(version)) => {
                format!("version {version} of subject {subject:?}")
            }
            Self::Id(id) => format!("the schema with id {id}"),
        }
    }

    fn under(&self, base: &Url) -> Url {
        let mut url = base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            match self {
                Self::Subject(subject, version) => {
                    let version = version.map_or("latest".into(), |version| version.to_string());
                    path.pop_if_empty().extend(["subjects", subject, "versions", &version])
                }
                Self::Id(id) => path.pop_if_empty().extend(["schemas", "ids", &id.to_string()]),
            };
        }
        url
    }
}

impl RegistryClient {
    pub fn new(urls: Vec<Url>, login: RegistryLogin) -> Result<Self> {
        Ok(Self { urls, clients: login.clients()?, login })
    }

    /// `known` is what the last look-up gave. If the id is the same, nothing more is fetched.
    pub async fn fetch(
        &self,
        wanted: &Wanted,
        format: SchemaFormat,
        known: Option<FetchedSchema>,
    ) -> Result<FetchedSchema, NoSchema> {
        let unusable = |problem: &str| NoSchema::unusable(&wanted.describe(), problem);
        let found = self.get(wanted).await?;
        let id = if let Wanted::Id(id) = wanted { Some(*id) } else { found.id };
        let (id, version) = (id.ok_or_else(|| unusable("it has no id"))?, found.version);
        if let Some(known) = known.filter(|known| known.id == id) {
            return Ok(FetchedSchema { version, ..known });
        }
        let own_format = found.format().map_err(|problem| unusable(&problem))?;
        if own_format != format {
            return Err(unusable(&format!("it is {own_format}, and the flags ask for {format}")));
        }
        let mut text = SchemaText { id, format, text: found.schema, references: Vec::new() };
        self.add_references(wanted, found.references.unwrap_or_default(), &mut text).await?;
        let text_bytes = text.bytes();
        // A library that panics at a schema then fails only this task.
        let compiled = tokio::task::spawn_blocking(move || Schema::compile(&text)).await;
        let schema = compiled.unwrap_or_else(|_| Err("it cannot be compiled".into()));
        let schema = schema.map_err(|problem| unusable(&http::shorten(&problem)))?;
        Ok(FetchedSchema { id, version, schema, text_bytes })
    }

    /// Adds each reference once, after those that it uses itself.
    async fn add_references(
        &self,
        root: &Wanted,
        direct: Vec<Reference>,
        text: &mut SchemaText,
    ) -> Result<(), NoSchema> {
        let too_large = || {
            let problem =
                format!("it has more than {MOST_REFERENCES} references, or 2 MiB of text");
            NoSchema::unusable(&root.describe(), &problem)
        };
        let (mut seen, mut bytes) = (Vec::<String>::new(), text.text.len());
        // Each entry is a schema that has been fetched, and its references that have not been looked at.
        let mut unfinished = vec![(None, direct.into_iter())];
        while let Some((_, references)) = unfinished.last_mut() {
            let Some(Reference { name, subject, version }) = references.next() else {
                text.references.extend(unfinished.pop().and_then(|(fetched, _)| fetched));
                continue;
            };
            if seen.contains(&name) {
                continue;
            }
            let found = self.get(&Wanted::Subject(subject, version.try_into().ok())).await?;
            bytes += found.schema.len();
            if seen.len() == MOST_REFERENCES || bytes > MAX_TEXT_BYTES {
                return Err(too_large());
            }
            seen.push(name.clone());
            unfinished.push((
                Some((name, found.schema)),
                found.references.unwrap_or_default().into_iter(),
            ));
        }
        Ok(())
    }

    async fn get(&self, wanted: &Wanted) -> Result<RegisteredSchema, NoSchema> {
        let mut answer = self.get_from(&self.urls[0], wanted).await;
        for url in &self.urls[1..] {
            if let Err(NoSchema::Unavailable(_)) = answer {
                answer = self.get_from(url, wanted).await;
            }
        }
        answer
    }

    /// A refused login is tried once more if the secret has changed since.
    async fn get_from(&self, base: &Url, wanted: &Wanted) -> Result<RegisteredSchema, NoSchema> {
        let headers = self.login.headers(None).await.map_err(NoSchema::Unavailable)?;
        let (mut status, mut body) = self.request(base, wanted, headers.clone()).await?;
        if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&status) {
            let newest = self.login.headers(Some(&headers)).await.map_err(NoSchema::Unavailable)?;
            if newest != headers {
                (status, body) = self.request(base, wanted, newest).await?;
            }
        }
        answer::read(base, &wanted.describe(), status, &body)
    }

    async fn request(
        &self,
        base: &Url,
        wanted: &Wanted,
        headers: HeaderMap,
    ) -> Result<(StatusCode, Vec<u8>), NoSchema> {
        let request = self.clients.for_url(base).get(wanted.under(base)).headers(headers);
        let request =
            request.header(ACCEPT, "application/vnd.schemaregistry.v1+json, application/json");
        let response =
            request.send().await.map_err(|error| no_answer(base, &error.without_url()))?;
        let status = response.status();
        Ok((status, http::body(response).await.map_err(|error| no_answer(base, &*error))?))
    }
}

fn no_answer(url: &Url, error: &(dyn StdError + 'static)) -> NoSchema {
    let reason = http::describe(error);
    let (class, problem, fix) = if reason.contains("certificate verify failed") {
        let fix = "give the certificate of its authority with --schema-registry-ca";
        (Class::Login, "has a certificate that walpost does not trust", fix)
    } else if reason.contains(" alert ") {
        (Class::Login, "refuses the TLS handshake", "give or correct --schema-registry-certificate")
    } else {
        (Class::Transient, "does not answer", "check the registry, and --schema-registry")
    };
    NoSchema::Unavailable(registry_error(url, class, problem).note(reason).next(fix))
}
