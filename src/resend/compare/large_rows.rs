//! The rows whose payload or headers the scan has left unread. Their content matters only if Kafka has a
//! record to compare it with, so such a row is read whole only then, and one at a time.

use std::collections::HashMap;

use super::digest::{IdHash, RowDigest, content_hash_of};
use crate::kafka::Record;
use crate::model::error::Result;
use crate::model::event::Event;
use crate::resend::table::{TableSnapshot, ValueLimits};

/// A value can be this many times as long as its part of the record, because JSON may spell one byte of a
/// header with six.
const MOST_SHRINKAGE: usize = 6;

/// It has one small entry for each row of several megabytes.
#[derive(Default)]
pub(super) struct LargeRows(HashMap<IdHash, SameId>);

#[derive(Default)]
struct SameId {
    rows: Vec<RowDigest>,
    /// The size of the largest record that has the id.
    record_bytes: Option<usize>,
}

impl LargeRows {
    pub fn add(&mut self, id: IdHash, row: RowDigest) {
        self.0.entry(id).or_default().rows.push(row);
    }

    pub fn handle_record(&mut self, id: IdHash, record: &Record<'_>) {
        let Some(same_id) = self.0.get_mut(&id) else { return };
        let headers = record.headers().flat_map(|(name, value)| [Some(name), value]);
        let bytes = headers.chain([record.value()]).flatten().map(<[u8]>::len).sum();
        same_id.record_bytes = same_id.record_bytes.max(Some(bytes));
    }

    /// Hashes the rows that have a record. A row that is far larger than its records differs from them, and
    /// stays unread. `visit` gets each event that is read.
    pub async fn hash_content(
        &mut self,
        snapshot: &mut TableSnapshot,
        mut visit: impl FnMut(&Event) -> Result<()>,
    ) -> Result<()> {
        for SameId { rows, record_bytes } in self.0.values_mut() {
            let Some(record_bytes) = *record_bytes else { continue };
            let limit = ValueLimits::OF_THE_STREAM.content.max(record_bytes * MOST_SHRINKAGE);
            for row in rows {
                for event in snapshot.fetch_within(&[row.order.locator], limit).await? {
                    row.content_hash = content_hash_of(&event);
                    visit(&event)?;
                }
            }
        }
        Ok(())
    }

    pub fn into_rows(self) -> impl Iterator<Item = (Option<IdHash>, RowDigest)> {
        let with_id = |(id, SameId { rows, .. })| rows.into_iter().map(move |row| (Some(id), row));
        self.0.into_iter().flat_map(with_id)
    }
}
