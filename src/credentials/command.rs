//! Runs the user's command that prints a password or token. Neither the command nor anything that it prints is
//! ever shown, because both may hold secrets.

use std::process::Stdio;
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::time::timeout;

use super::secret::TIME_LIMIT;
use crate::model::error::{Class, Error, Result};

const MAX_OUTPUT_BYTES: u64 = 64 << 10;

#[derive(Clone, Debug)]
pub struct SecretCommand {
    /// The flag that gave the command.
    pub flag: &'static str,
    pub line: SecretString,
}

/// Runs the command `$1`, and kills its whole process group if standard input ends first. That happens when walpost
/// gives the command up, and also when walpost itself ends in any way.
const SUPERVISOR: &str = r#"
    exec 3<&0 </dev/null
    { read -r _ <&3; kill -9 0; } >&- &
    /bin/sh -c "$1" 3<&-
    status=$?
    kill $!; wait; exit $status"#;

impl SecretCommand {
    /// A blank value, such as an empty variable, gives no command.
    pub fn of_flag(flag: &'static str, line: &Option<String>) -> Option<Self> {
        let line = line.as_deref().filter(|line| !line.trim().is_empty())?;
        Some(Self { flag, line: line.into() })
    }

    /// Gives what the command has printed on stdout.
    pub async fn run(&self) -> Result<SecretString> {
        self.run_within(TIME_LIMIT).await
    }

    async fn run_within(&self, limit: Duration) -> Result<SecretString> {
        let problem = format!("has not ended within {} s", limit.as_secs());
        let output = timeout(limit, self.output()).await;
        output.unwrap_or_else(|_| Err(self.failure(Class::Transient, &problem)))
    }

    async fn output(&self) -> Result<SecretString> {
        let broken = |error| self.failure(Class::Transient, &format!("cannot be run: {error}"));
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", SUPERVISOR, "sh", self.line.expose_secret()]).process_group(0);
        shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let (mut child, mut output) = (shell.spawn().map_err(broken)?, Vec::new());
        // Waiting for the child would close it.
        let _stdin = child.stdin.take();
        if let Some(stdout) = child.stdout.take() {
            stdout.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut output).await.map_err(broken)?;
        }
        if output.len() as u64 > MAX_OUTPUT_BYTES {
            return Err(self.failure(Class::Login, "prints more than 64 KiB"));
        }
        let status = child.wait().await.map_err(broken)?;
        match status.code() {
            Some(0) => (String::from_utf8(output).map(SecretString::from))
                .map_err(|_| self.failure(Class::Login, "prints text that is not UTF-8")),
            Some(126) => Err(self.failure(Class::Login, "names a file that is not executable")),
            Some(127) => Err(self.failure(Class::Login, "names a program that is not found")),
            _ => Err(self.failure(Class::Transient, &format!("has failed ({status})"))),
        }
    }

    fn failure(&self, class: Class, problem: &str) -> Error {
        Error::new(class, format!("{} {problem}", self.flag))
            .note("Its output is not shown, because it may hold a secret.")
            .next("run that command yourself, as walpost's user and with its environment")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(line: &str) -> SecretCommand {
        SecretCommand { flag: "--flag", line: line.into() }
    }

    #[tokio::test]
    async fn each_failure_has_its_class_and_shows_no_output() {
        let output = command("echo noise >&2; echo a 'b'").run().await.unwrap();
        assert_eq!(output.expose_secret(), "a b\n");
        for (line, class, problem) in [
            ("echo hunter2; echo hunter2 >&2; exit 3", Class::Transient, "exit status: 3"),
            ("kill -9 $$", Class::Transient, "exit status: 137"),
            ("/nowhere/hunter2", Class::Login, "is not found"),
            ("/dev/null", Class::Login, "is not executable"),
            ("yes hunter2", Class::Login, "more than 64 KiB"),
            (r"printf 'hunter2\377'", Class::Login, "not UTF-8"),
        ] {
            let error = command(line).run().await.unwrap_err();
            assert!(error.class == class && error.cause.contains(problem), "{line}: {error}");
            assert!(!error.to_string().contains("hunter2"), "{error}");
        }
    }

    #[tokio::test]
    async fn a_command_that_hangs_is_killed_with_all_that_it_has_started() {
        let directory = tempfile::tempdir().unwrap();
        let fifo = directory.path().join("fifo");
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let hanging = command(&format!("sleep 1000 > {} & wait", fifo.display()));
        // The read ends only when the process that has the other end is gone.
        let read = tokio::task::spawn_blocking(move || std::fs::read(fifo));
        let error = hanging.run_within(Duration::from_secs(2)).await.unwrap_err();
        assert_eq!(error.cause, "--flag has not ended within 2 s");
        timeout(Duration::from_secs(60), read).await.unwrap().unwrap().unwrap();
    }
}
