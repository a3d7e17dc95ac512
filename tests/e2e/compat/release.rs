//! The released binary, and the fixtures that it wrote.

use std::fs;
use std::path::PathBuf;

use harness::{in_repository, installed, is_blessing};

pub fn binary() -> PathBuf {
    installed("WALPOST_TEST_RELEASE")
}

fn fixture_path(name: &str) -> PathBuf {
    in_repository("tests/fixtures/release-0c46af5").join(name)
}

pub fn read_fixture(name: &str) -> String {
    fs::read_to_string(fixture_path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
}

pub fn write_fixture(name: &str, text: &str) {
    fs::write(fixture_path(name), text).unwrap();
}

/// Checks that the fixture holds this text. With `WALPOST_TEST_BLESS`, it is written first.
#[track_caller]
pub fn assert_fixture_is(name: &str, text: &str) {
    if is_blessing() {
        write_fixture(name, text);
    }
    let stored = read_fixture(name);
    for (number, (stored, written)) in (1..).zip(stored.lines().zip(text.lines())) {
        assert_eq!(stored, written, "line {number} of {name}, and what the release writes there");
    }
    assert_eq!(stored.lines().count(), text.lines().count(), "the number of lines in {name}");
}

/// Checks that today's lines include each line of the fixture. Today may have more.
#[track_caller]
pub fn assert_has_every_line_of(name: &str, todays: &[String]) {
    let stored = read_fixture(name);
    assert!(!stored.is_empty(), "{name} is empty");
    let lost: Vec<_> =
        stored.lines().filter(|line| !todays.iter().any(|own| own == line)).collect();
    assert!(
        lost.is_empty(),
        "the release had these, and today's binary does not:\n{}",
        lost.join("\n")
    );
}
