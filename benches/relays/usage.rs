//! What processes have used, from /proc.

use std::fs;

use harness::wait_until;
use nix::unistd::Pid;

use crate::testbed::Testbed;

const TICKS_A_SECOND: f64 = 100.0;

/// The fields of `/proc/PID/stat` that follow the process's name.
fn fields(pid: &str) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit(") ").next()?.split(' ').map(Into::into).collect())
}

/// Adds the user time in field `first` to the system time in the next field.
fn seconds(pid: Pid, first: usize) -> f64 {
    let fields = fields(&pid.to_string()).unwrap();
    fields[first..][..2].iter().map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
        / TICKS_A_SECOND
}

pub fn cpu(pid: Pid) -> f64 {
    seconds(pid, 11)
}

/// The CPU seconds of the children that have exited and been waited for.
pub fn cpu_of_children(pid: Pid) -> f64 {
    seconds(pid, 13)
}

/// The CPU seconds of all Postgres backends except the testbed's own. It waits until they have
/// exited.
pub fn cpu_of_postgres(testbed: &Testbed) -> f64 {
    let pid_file =
        fs::read_to_string(testbed.postgres.server.dir.join("data/postmaster.pid")).unwrap();
    let postmaster = Pid::from_raw(pid_file.lines().next().unwrap().parse().unwrap());
    testbed.db.wait_until("count(*) = 1 FROM pg_stat_activity WHERE datname IS NOT NULL");
    wait_until("the backends have ended", || {
        let known = testbed.db.column("SELECT pid FROM pg_stat_activity");
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let is_child =
            |pid: &String| fields(pid).is_some_and(|fields| fields[1] == postmaster.to_string());
        pids.filter(|pid| pid.parse::<u32>().is_ok())
            .filter(is_child)
            .all(|child| known.contains(&child))
    });
    cpu_of_children(postmaster)
}

/// The process's peak memory in MB, or `None` once it has exited.
pub fn peak_memory(pid: Pid) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with("VmHWM"))?;
    Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? * 1024.0 / 1e6)
}

pub fn reset_peak_memory(pid: Pid) {
    fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
}
