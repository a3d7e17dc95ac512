//! What processes have used, from /proc.

use std::fs;

use harness::wait_until;
use nix::unistd::Pid;

use crate::arena::Arena;

const TICKS_A_SECOND: f64 = 100.0;

/// Those that follow a process's name.
fn fields(pid: &str) -> Option<Vec<String>> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Some(stat.rsplit(") ").next()?.split(' ').map(Into::into).collect())
}

/// In user mode and in the kernel.
fn seconds(pid: Pid, first: usize) -> f64 {
    let fields = fields(&pid.to_string()).unwrap();
    fields[first..][..2].iter().map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
        / TICKS_A_SECOND
}

pub fn cpu(pid: Pid) -> f64 {
    seconds(pid, 11)
}

/// Of those that have ended and been waited for.
pub fn cpu_of_children(pid: Pid) -> f64 {
    seconds(pid, 13)
}

/// Of every connection but the arena's own, once they have all ended.
pub fn cpu_of_postgres(arena: &Arena) -> f64 {
    let pid_file =
        fs::read_to_string(arena.postgres.server.dir.join("data/postmaster.pid")).unwrap();
    let postmaster = Pid::from_raw(pid_file.lines().next().unwrap().parse().unwrap());
    arena.db.wait_until("count(*) = 1 FROM pg_stat_activity WHERE datname IS NOT NULL");
    wait_until("the backends have ended", || {
        let known = arena.db.column("SELECT pid FROM pg_stat_activity");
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

/// In MB. `None` once it has exited.
pub fn peak_memory(pid: Pid) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with("VmHWM"))?;
    Some(line.split_whitespace().nth(1)?.parse::<f64>().ok()? * 1024.0 / 1e6)
}

pub fn forget_peak_memory(pid: Pid) {
    fs::write(format!("/proc/{pid}/clear_refs"), "5").unwrap();
}
