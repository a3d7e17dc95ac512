//! Servers and other programs that run in the background during a test.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::unistd::Pid;

/// A process that cannot outlive the tests. A shell starts it, and kills it when the shell's standard
/// input closes: when this value is dropped, or when the test process dies.
pub struct BackgroundProcess {
    shell: Child,
    pub pid: Pid,
}

impl BackgroundProcess {
    pub fn spawn(log: &Path, arguments: &[String]) -> Self {
        let script = r#"log=$1; shift; "$@" >>"$log" 2>&1 & echo $!; read -r _; kill -9 $!; wait"#;
        let mut shell = Command::new("sh");
        shell.args(["-c", script, "sh"]).arg(log).args(arguments);
        let mut shell = shell
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let pid = BufReader::new(shell.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { shell, pid: Pid::from_raw(pid.parse().unwrap()) }
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        // `wait` first closes the shell's standard input.
        self.shell.wait().unwrap();
    }
}
