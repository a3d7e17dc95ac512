//! The password file and the service file.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use secrecy::SecretString;
use tracing::warn;

use crate::model::error::{Error, Result};
use crate::model::text_file;

/// The password on the first line that matches host, port, database and user.
pub(super) fn password(path: &Path, wanted: [&str; 4]) -> Option<SecretString> {
    if path.metadata().ok()?.mode() & 0o077 != 0 {
        warn!("{} is ignored, since others can read it: run chmod 600 on it", path.display());
        return None;
    }
    let bytes = text_file::read_bytes(path).inspect_err(|error| warn!("{}", error.cause)).ok()?;
    // Other lines may be in any encoding.
    let text = String::from_utf8_lossy(&bytes);
    let password = find_password(&text, wanted);
    if text.contains('\0') || password.as_ref().is_some_and(|found| found.contains('\u{fffd}')) {
        warn!("{} is not UTF-8: save it as UTF-8", path.display());
    }
    password.map(SecretString::from)
}

pub(super) fn find_password(text: &str, wanted: [&str; 4]) -> Option<String> {
    text.lines().filter(|line| !line.starts_with('#')).find_map(|mut line| {
        for wanted in wanted {
            line = match (line.strip_prefix("*:"), field(line)) {
                (Some(rest), _) => rest,
                (None, (value, rest)) if value == wanted => rest?,
                _ => return None,
            };
        }
        Some(field(line).0)
    })
}

/// The text up to an unescaped colon, and what follows that colon.
fn field(line: &str) -> (String, Option<&str>) {
    let (mut value, mut chars) = (String::new(), line.chars());
    loop {
        match chars.next() {
            None => return (value, None),
            Some(':') => return (value, Some(chars.as_str())),
            Some('\\') => value.push(chars.next().unwrap_or('\\')),
            Some(c) => value.push(c),
        }
    }
}

/// The settings under `[name]`, if the file exists and has that section.
pub(super) fn service(path: &Path, name: &str) -> Result<Option<Vec<(String, String)>>> {
    if !path.exists() {
        return Ok(None);
    }
    let text = text_file::read(path)?;
    let mut lines = text_file::settings(&text).skip_while(|(_, line)| *line != format!("[{name}]"));
    if lines.next().is_none() {
        return Ok(None);
    }
    let pair = |(number, line): (usize, &str)| match line.split_once('=') {
        Some((key, value)) => Ok((key.trim().into(), value.trim().into())),
        None => Err(Error::usage(format!("{}, line {number}: write key=value", path.display()))),
    };
    lines.take_while(|(_, line)| !line.starts_with('[')).map(pair).collect::<Result<_>>().map(Some)
}
