//! Runs the binary, outside the checkout and with an empty environment.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::fs::{self, File};
use std::io::PipeReader;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::wait::wait_until;

/// The binary under test: `WALPOST_TEST_BINARY`, or else the one that Cargo built for this run.
pub fn binary() -> PathBuf {
    let named = ["WALPOST_TEST_BINARY", "CARGO_BIN_EXE_walpost"].into_iter().find_map(env::var_os);
    // An older Cargo sets its variable only while it compiles walpost's own tests. It puts them in
    // a folder beside the binary.
    let beside_tests = || env::current_exe().unwrap().parent().unwrap().with_file_name("walpost");
    named.map_or_else(beside_tests, PathBuf::from)
}

pub struct Walpost(Command, TempDir);

impl Walpost {
    pub fn new(arguments: &[&str]) -> Self {
        Self::at(binary(), arguments)
    }

    /// Runs another build of walpost.
    pub fn at(binary: impl AsRef<OsStr>, arguments: &[&str]) -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut command = Command::new(binary);
        command.env_clear().env("HOME", home.path()).current_dir(&home).stdin(Stdio::null());
        // No test may reach a cloud's metadata address.
        command.env("AWS_EC2_METADATA_DISABLED", "true");
        #[cfg(target_os = "linux")]
        // SAFETY: prctl is safe between fork and exec.
        unsafe {
            command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?));
        }
        Self(command, home).args(arguments)
    }

    pub fn args(mut self, arguments: &[&str]) -> Self {
        self.0.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn envs(mut self, variables: &[(&str, &str)]) -> Self {
        self.0.envs(variables.iter().copied());
        self
    }

    pub(crate) fn home(&self) -> &Path {
        self.1.path()
    }

    pub fn spawn(self) -> Running {
        let Self(mut command, home) = self;
        let [stdout, stderr] =
            ["stdout", "stderr"].map(|name| File::create(home.path().join(name)).unwrap());
        let environment = (command.get_envs())
            .filter(|(_, value)| *value != Some(home.path().as_os_str()))
            .filter_map(|(name, value)| Some((name.into(), value?.into())))
            .collect();
        Running { child: command.stdout(stdout).stderr(stderr).spawn().unwrap(), home, environment }
    }

    /// Like [`Self::spawn`], but stdout and stderr are one pipe, which the caller may leave unread.
    pub fn spawn_into_pipe(self) -> (Running, PipeReader) {
        let (Self(mut command, home), (reader, writer)) = (self, std::io::pipe().unwrap());
        ["stdout", "stderr"].iter().for_each(|name| drop(File::create(home.path().join(name))));
        let child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        (Running { child, home, environment: Vec::new() }, reader)
    }

    #[track_caller]
    pub fn finish(self) -> Exit {
        self.spawn().wait()
    }
}

/// A running walpost. Dropping it kills the process with SIGKILL.
pub struct Running {
    child: Child,
    home: TempDir,
    environment: Vec<(OsString, OsString)>,
}

impl Running {
    pub fn log(&self) -> String {
        fs::read_to_string(self.home.path().join("stderr")).unwrap()
    }

    pub fn output(&self) -> String {
        fs::read_to_string(self.home.path().join("stdout")).unwrap()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait_for_log(&mut self, text: &str) {
        wait_until(&format!("walpost logs {text:?}"), || {
            !self.is_running() || self.log().contains(text)
        });
        assert!(self.log().contains(text), "walpost exited without logging {text:?}");
    }

    #[track_caller]
    pub fn wait_for_log_times(&mut self, text: &str, times: usize) {
        wait_until(&format!("walpost logs {text:?} {times} times"), || {
            assert!(self.is_running(), "walpost has exited");
            self.log().matches(text).count() >= times
        });
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        crate::signal::send(self.pid(), signal);
    }

    /// The most memory that it has held so far, in MiB.
    pub fn peak_memory(&self) -> u64 {
        self.peak_memory_while_running().expect("it is running")
    }

    /// Like [`Self::peak_memory`], but `None` once the process has exited.
    pub fn peak_memory_while_running(&self) -> Option<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid())).ok()?;
        let line = status.lines().find(|line| line.starts_with("VmHWM"))?;
        Some(line.split_whitespace().nth(1)?.parse::<u64>().ok()? / 1024)
    }

    #[track_caller]
    pub fn terminate(self) -> Exit {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    #[track_caller]
    pub fn wait(mut self) -> Exit {
        wait_until("walpost exits", || !self.is_running());
        Exit {
            code: self.child.wait().unwrap().code(),
            stdout: self.output(),
            stderr: self.log(),
            environment: self.environment.clone(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        if std::thread::panicking() {
            eprintln!("walpost's log:\n{}", self.log());
        }
    }
}

pub struct Exit {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    /// The variables that the test set, which a command that is advised gets too.
    pub(crate) environment: Vec<(OsString, OsString)>,
}

/// Leaves the environment out, because tests look for secrets in this text.
impl fmt::Debug for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { code, stdout, stderr, .. } = self;
        write!(f, "Exit {{ code: {code:?}, stdout: {stdout:?}, stderr: {stderr:?} }}")
    }
}

impl Exit {
    #[track_caller]
    pub fn succeeds(&self) -> &Self {
        self.exits(0, &[])
    }

    /// Checks that walpost exited with this code, and that stderr has each of these texts.
    #[track_caller]
    pub fn exits(&self, code: i32, says: &[&str]) -> &Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        for text in says {
            assert!(self.stderr.contains(text), "{text:?} is not in:\n{}", self.stderr);
        }
        self
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        self.succeeds().report()
    }

    /// What it printed as JSON, however it exited.
    #[track_caller]
    pub fn report(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// The advice after `Next:`.
    pub fn next(&self) -> &str {
        self.stderr.split_once("Next: ").expect("advice").1.trim()
    }
}
