//! What docs/applications.md shows an application's developers, on real servers.

mod consumer;
mod environments;
mod migrations;
mod writers;

use std::process::Command;

use harness::*;

const PAGE: &str = include_str!("../../docs/applications.md");
const OUTBOX_SQL: &str = include_str!("../../examples/outbox.sql");

/// The part of the page from this heading to the next one.
fn section(heading: &str) -> &'static str {
    let (_, rest) = PAGE.split_once(&format!("# {heading}\n")).expect(heading);
    rest.split("\n##").next().unwrap()
}

/// The first shell block under this heading.
fn commands_under(heading: &str) -> &'static str {
    let (_, rest) = section(heading).split_once("```sh\n").expect("a shell block");
    rest.split("```").next().unwrap()
}

/// Bash, with walpost, Postgres's programs and the examples' Python on its path. It stops at the first
/// command that fails, and has none of the user's settings for Postgres or walpost.
fn shell(script: &str) -> Command {
    let first = [
        binary().parent().unwrap().into(),
        installed("WALPOST_PG_BIN"),
        installed("WALPOST_TEST_PYTHON").join("bin"),
    ];
    let path = std::env::var_os("PATH").unwrap();
    let path = std::env::join_paths(first.into_iter().chain(std::env::split_paths(&path))).unwrap();
    let mut command = Command::new("bash");
    for (name, _) in std::env::vars() {
        if ["PG", "WALPOST_", "DATABASE_", "DJANGO_"].iter().any(|start| name.starts_with(start)) {
            command.env_remove(name);
        }
    }
    command.args(["-euo", "pipefail", "-c", script]).env("PATH", path);
    // A script that names no server must not reach one that the machine happens to have.
    command.env("PGHOST", concat!(env!("CARGO_TARGET_TMPDIR"), "/no-server"));
    command
}
