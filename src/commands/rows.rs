//! The flags that choose among the outbox's rows.

use clap::Args;

use crate::resend::{Moment, Range, Selection};

#[derive(Args)]
#[command(next_help_heading = "Rows")]
pub struct RowFlags {
    /// The event with this id; repeatable
    #[arg(long, value_name = "ID")]
    event_id: Vec<String>,
    /// Events with this key; repeatable
    #[arg(long, allow_negative_numbers = true)]
    key: Vec<String>,
    /// Events for this topic; repeatable
    #[arg(long)]
    topic: Vec<String>,
    /// Rows from this time on: 6h, 2026-12-24, 2026-12-24T09:30:00Z, or as Postgres prints it
    #[arg(long, value_name = "TIME")]
    since: Option<Moment>,
    /// Rows from before this time
    #[arg(long, value_name = "TIME")]
    until: Option<Moment>,
    /// Rows for which this SQL condition holds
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

/// Words to follow a count of rows.
pub fn in_words(Range { since, until }: &Range) -> String {
    let bounds = [("since", since), ("until", until)];
    bounds.iter().filter_map(|(word, time)| Some(format!(" {word} {}", time.as_ref()?))).collect()
}
