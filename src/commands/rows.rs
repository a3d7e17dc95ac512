//! The flags that choose among the outbox's rows.

use clap::Args;

use crate::resend::{Selection, TimeBound, TimeRange};

#[derive(Args)]
#[command(next_help_heading = "Rows")]
pub struct RowFlags {
    /// Select the event with this id.
    ///
    /// You can repeat the flag. If you give several kinds of row flags, a row must match them all.
    #[arg(long, value_name = "ID")]
    event_id: Vec<String>,
    /// Select the events with this key, written as its column has it.
    ///
    /// You can repeat the flag.
    #[arg(long, allow_negative_numbers = true)]
    key: Vec<String>,
    /// Select the events for this topic, named as in Kafka.
    ///
    /// You can repeat the flag.
    #[arg(long)]
    topic: Vec<String>,
    /// Select the rows that were written at this time or later.
    ///
    /// Give an age such as `6h`, a date such as `2026-12-24`, a time such as
    /// `2026-12-24T09:30:00Z`, or a time as Postgres prints it.
    #[arg(long, value_name = "TIME")]
    since: Option<TimeBound>,
    /// Select the rows that were written before this time, given as for --since.
    #[arg(long, value_name = "TIME")]
    until: Option<TimeBound>,
    /// Select the rows for which this SQL condition is true.
    ///
    /// It runs in a read-only transaction, with the time zone UTC.
    #[arg(long = "where", value_name = "SQL")]
    condition: Option<String>,
}

impl RowFlags {
    pub fn selection(self) -> Selection {
        let trimmed =
            |values: Vec<String>| values.iter().map(|value| value.trim().into()).collect();
        Selection {
            event_ids: trimmed(self.event_id),
            keys: self.key,
            topics: trimmed(self.topic),
            since: self.since,
            until: self.until,
            condition: self.condition,
            condition_flag: None,
        }
    }
}

/// Describes a time range, in words that can follow a count of rows.
pub fn in_words(TimeRange { since, until }: &TimeRange) -> String {
    let bounds = [("since", since), ("until", until)];
    bounds.iter().filter_map(|(word, time)| Some(format!(" {word} {}", time.as_ref()?))).collect()
}
