//! Reads the small text files that people save by hand.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::error::{Error, Result};

const LARGEST: u64 = 1 << 20;

pub fn read(path: &Path) -> Result<String> {
    let unreadable = |why: String| Error::usage(format!("cannot read {}: {why}", path.display()));
    let mut text = String::new();
    let length = File::open(path)
        .and_then(|file| file.take(LARGEST + 1).read_to_string(&mut text))
        .map_err(|error| unreadable(error.to_string()))?;
    if length as u64 > LARGEST {
        return Err(unreadable("it is larger than 1 MiB".into()));
    }
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// The trimmed lines that are neither blank nor comments, each with its number.
pub fn settings(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = (1..).zip(text.lines().map(str::trim));
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with(['#', '!']))
}
