//! walpost beside the relays that it replaces. `./dev peers` installs them.

#[allow(dead_code, unused_imports, reason = "the harness also serves the other tests")]
#[path = "../harness/src/lib.rs"]
mod harness;

#[path = "../harness/src/connect.rs"]
mod connect;
mod debezium;
mod poller;
mod watermill;

use std::fs;

use harness::{Capture, assert_same};
use serde_json::json;

impl Capture {
    /// `WALPOST_TEST_BLESS` stores it instead.
    #[track_caller]
    pub fn assert_is_stored_as(&self, name: &str) {
        if std::env::var_os("WALPOST_TEST_BLESS").is_some() {
            let head = json!({ "table": self.table, "rows": self.rows, "flags": self.flags, "topics": self.topics });
            let lines = [&head].into_iter().chain(&self.records).map(|line| format!("{line}\n"));
            fs::write(Self::path(name), lines.collect::<String>()).unwrap();
        }
        assert_same(&self.records, &Self::load(name).records);
    }
}
