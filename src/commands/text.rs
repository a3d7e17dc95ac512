//! Formats the tables, counts and payloads that the commands print.

use comfy_table::{Table, presets};
use serde_json::{Value, json};

use crate::model::error::Printable;
use crate::model::event::Event;

/// How much of a payload or a header is shown.
const PREVIEW: usize = 2_000;

pub(super) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| Printable(&cell).to_string())));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub(super) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn preview(bytes: &[u8]) -> String {
    let start = String::from_utf8_lossy(&bytes[..bytes.len().min(PREVIEW)]);
    if bytes.len() > PREVIEW { format!("{start}… ({} bytes)", bytes.len()) } else { start.into() }
}

/// An event's headers and payload, as named lines.
pub(super) fn contents(event: &Event) -> impl Iterator<Item = (&'static str, String)> {
    let header = |(name, value): (&str, Option<&[u8]>)| {
        ("header", format!("{name}: {}", value.map_or("(null)".into(), preview)))
    };
    let payload = event.get(&event.payload).map_or("(none)".into(), preview);
    event.headers().map(header).chain([("payload", payload)])
}

pub(super) fn headers_as_json(event: &Event) -> Value {
    let header = |(name, value): (&str, Option<&[u8]>)| json!({ "name": name, "value": value.map(String::from_utf8_lossy) });
    event.headers().map(header).collect()
}
