//! Today's binary keeps working with what the released one stored, and beside it.
//!
//! The tests that are marked `ignore` run the released binary, which `./dev compat` builds. The
//! others read what it wrote to `tests/fixtures/release-0c46af5`, and are part of `./dev test`.
//! `WALPOST_TEST_BLESS=1 ./dev compat` has the release write those files again.

mod connection_variables;
mod help;
mod interface;
mod pipeline;
mod release;
mod rolling_upgrade;
mod saved_pipeline;
mod sql_interface;
mod upgrade;
