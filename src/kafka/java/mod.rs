//! Translates the `client.properties` of Kafka's Java client into librdkafka's properties.
//!
//! `syntax` reads the file into `settings`. `login` takes those that say how to log in, with the
//! help of `jaas`. `stores` takes those that name certificates and keys, which `store_contents`
//! decodes. `names` says what becomes of the rest. Each part adds to one `translation`.
//!
//! No message repeats a value, other than the path of a store. Nor does it repeat a word that is
//! not clearly a setting's name, because a password with a stray quote or line break falls into
//! pieces that look like names.

mod jaas;
mod login;
mod names;
mod settings;
mod store_contents;
mod stores;
mod syntax;
#[cfg(test)]
mod tests;
mod translation;

pub(super) use names::misplaced_name;
pub use settings::Fault;
pub(super) use translation::Translation;

use std::collections::BTreeMap;

use crate::credentials::ReadFiles;
use crate::model::text_file;

/// A file is Java's if it has a setting that only Java takes, or a line that is not `name=value`.
/// librdkafka refuses both, so no file that it accepts is read with Java's escapes.
pub(super) fn is_java(text: &str) -> bool {
    text_file::settings(text).any(|(_, line)| {
        match line.split_once('=').map(|(name, value)| (name.trim(), value)) {
            Some(("ssl.endpoint.identification.algorithm", "")) => true,
            Some((name, _)) if syntax::is_name(name) => names::is_only_javas(name),
            _ => true,
        }
    })
}

/// Reads any text in the syntax of Java's properties. The values are trimmed.
pub fn read_java_properties(text: &str) -> Result<BTreeMap<String, String>, Fault> {
    Ok(syntax::parse(text)?.into_rest().into_iter().map(|it| (it.name, it.value)).collect())
}

/// Adds each store to `files` before it is read.
pub(super) fn translate<'a>(
    text: &str,
    files: &'a mut ReadFiles,
) -> Result<Translation<'a>, Fault> {
    let mut settings = syntax::parse(text)?;
    settings.prefer_prefix(names::PRODUCER_PREFIX);
    let mut translation = Translation::new(files);
    login::translate(&mut settings, &mut translation)?;
    stores::translate(&mut settings, &mut translation)?;
    names::translate(settings, &mut translation)?;
    Ok(translation)
}
