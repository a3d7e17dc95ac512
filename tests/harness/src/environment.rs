//! What the tests take from the machine: programs, paths, ports and unique names.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

/// Runs a program, and returns all that it printed. If it fails, the test fails with that output.
#[track_caller]
pub fn succeeds(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {}\n{text}", output.status);
    text
}

/// A path that `./dev` has filled and put in a variable.
pub fn installed(variable: &str) -> PathBuf {
    let path = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.exists());
    path.unwrap_or_else(|| {
        panic!("{variable} names nothing that exists: run the test through ./dev, which sets it")
    })
}

/// A path in the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// The text of a file in the repository.
#[track_caller]
pub fn read_from_repository(path: &str) -> String {
    let text = std::fs::read_to_string(in_repository(path));
    text.unwrap_or_else(|error| panic!("{path}: {error}"))
}

/// Whether the tests should write their fixtures again before they compare with them.
pub fn is_blessing() -> bool {
    std::env::var_os("WALPOST_TEST_BLESS").is_some()
}

/// A port below the kernel's range for outgoing connections, so that no connection takes it while
/// its server restarts.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let next =
        || 15_000 + (std::process::id() * 997 + NEXT.fetch_add(1, Ordering::Relaxed)) % 15_000;
    std::iter::repeat_with(|| next() as u16)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .unwrap()
}

/// A name that no other test on the shared broker has.
pub fn unique(prefix: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}
