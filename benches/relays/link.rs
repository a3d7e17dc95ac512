//! The ways in which the programs reach Postgres.

use std::process::Command;
use std::sync::mpsc::channel;
use std::time::Duration;

use harness::{Postgres, installed, succeeds};
use nix::sched::{CloneFlags, unshare};

/// The two ends of the veth pair. Only Postgres listens on it, in its own network namespace.
pub const POSTGRES_ADDRESS: &str = "10.213.7.2";
const OWN_ADDRESS: &str = "10.213.7.1";

#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Loopback,
    Unix,
    Veth,
    /// Loopback, through a proxy that adds two milliseconds to each round trip.
    Delayed,
}

impl Link {
    /// The receive window and the pause with which a reader of the WAL is fastest.
    pub fn best_pace(self) -> (usize, Duration) {
        match self {
            Self::Loopback | Self::Veth => (32 << 10, Duration::from_millis(10)),
            // The proxy reads from Postgres at its own pace, so the window need only be large
            // enough that the proxy never waits.
            Self::Delayed => (4 << 20, Duration::from_millis(1)),
            Self::Unix => (0, Duration::from_micros(300)),
        }
    }
}

/// Starts Postgres from a thread that has a network namespace of its own. That needs root. The namespace and the pair
/// go when the benchmark and Postgres have ended.
pub fn start_behind_veth(settings: &str) -> Postgres {
    let ip = |arguments: String| succeeds(Command::new("ip").args(arguments.split(' ')));
    let (pid, (sender, receiver)) = (std::process::id(), channel());
    let settings = format!("{settings}\nlisten_addresses = '{POSTGRES_ADDRESS}'");
    let postgres = Postgres::create(installed("WALPOST_PG_BIN"), &settings);
    let rules = format!("local all all trust\nhost all all {OWN_ADDRESS}/32 trust\n");
    postgres.write("pg_hba.conf", rules.as_bytes());
    std::thread::spawn(move || {
        unshare(CloneFlags::CLONE_NEWNET).expect("a network namespace needs root");
        ip(format!("link add inner type veth peer name walpost-bench netns {pid}"));
        ip(format!("address add {POSTGRES_ADDRESS}/30 dev inner"));
        ip("link set inner up".into());
        sender.send(postgres.started()).unwrap();
    });
    let postgres = receiver.recv().unwrap();
    ip(format!("address add {OWN_ADDRESS}/30 dev walpost-bench"));
    ip("link set walpost-bench up".into());
    postgres
}
