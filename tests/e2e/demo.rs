//! `walpost demo`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use harness::*;
use nix::sys::signal::Signal;
use tempfile::TempDir;

/// Starts the demo with a temporary directory of its own, and with variables that it must ignore.
fn demo(flags: &[&str]) -> (Running, TempDir) {
    let scratch = tempfile::tempdir().unwrap();
    fs::set_permissions(&scratch, fs::Permissions::from_mode(0o1777)).unwrap();
    let demo = Walpost::new(&["demo", "--pg-bin", installed("WALPOST_PG_BIN").to_str().unwrap()])
        .args(flags);
    let demo = demo
        .env("TMPDIR", scratch.path().to_str().unwrap())
        .env("PGPORT", "1")
        .env("DATABASE_URL", "host=/nonexistent");
    (demo.spawn(), scratch)
}

fn is_empty(scratch: &TempDir) -> bool {
    fs::read_dir(scratch).unwrap().next().is_none()
}

#[test]
fn it_shows_events_in_commit_order_and_cleans_up() {
    let (demo, scratch) = demo(&[]);
    let exit = demo.wait();
    let shown = &exit.succeeds().stdout;
    let keys: Vec<_> = shown.split_whitespace().filter(|word| word.starts_with("order-")).collect();
    assert_eq!(keys, ["order-1", "order-3", "order-1", "order-1", "order-2"]);
    for text in
        ["mock broker", "rolls back", "overtaking", "ms after the commit", "Slot lag: 0 bytes"]
    {
        assert!(shown.contains(text), "{shown}");
    }
    assert!(is_empty(&scratch));
}

#[test]
fn keep_prints_commands_that_work_and_leaves_nothing_however_it_ends() {
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let (demo, scratch) = demo(&["--keep"]);
        wait_until("it prints commands", || demo.output().contains("psql"));
        let output = demo.output();
        let run = |program: &str, more: &str| {
            let line = output.lines().find(|line| line.trim().starts_with(program)).unwrap();
            let mut shell = Command::new("sh");
            let output = shell.args(["-c", &format!("{line} {more}")]).output().unwrap();
            assert!(output.status.success(), "{program} (./dev test installs it): {output:?}");
            String::from_utf8(output.stdout).unwrap()
        };
        run("psql", "");
        assert!(run("kcat", "-o beginning -c 6").contains("order-9 {\"id\": 9}"));

        let server = fs::read_dir(&scratch).unwrap().next().unwrap().unwrap().path();
        let pid = fs::read_to_string(server.join("data/postmaster.pid"))
            .unwrap()
            .lines()
            .next()
            .unwrap()
            .to_owned();
        demo.signal(signal);
        assert_eq!(demo.wait().code, (signal == Signal::SIGINT).then_some(0));
        wait_until("its files are gone", || is_empty(&scratch));
        wait_until("its Postgres is gone", || fs::read_link(format!("/proc/{pid}/exe")).is_err());
    }
}

/// The mock broker names a controller that does not exist. Waiting for that controller would delay
/// the first event by three seconds.
#[test]
fn a_look_up_through_the_bootstrap_address_does_not_wait_for_the_controller() {
    let mock = rdkafka::mocking::MockCluster::new(1).unwrap();
    let outbox = Outbox::plain();
    mock.create_topic(&outbox.topic, 1, 1).unwrap();
    outbox.insert(1..=1, 1);
    let run = Walpost::new(&["run", "--until-caught-up", "--database-url", &outbox.db.url]);
    let run = run.args(&[
        "--brokers",
        &mock.bootstrap_servers(),
        "--log-level",
        "debug",
        "-X",
        "debug=admin",
    ]);
    let log = run.finish().exits(0, &["DESCRIBECONFIGS"]).stderr.clone();
    assert!(!log.contains("looking up controller"), "{log}");
}

#[test]
fn the_error_of_a_failed_postgres_program_includes_its_standard_output() {
    let postgres = Postgres::create(installed("WALPOST_PG_BIN"), "");
    // pg_ctl prints this message on its standard output.
    let error = postgres.server.run("pg_ctl", &["status", "-D", "data"]).unwrap_err();
    assert_eq!(error.to_string(), "pg_ctl: pg_ctl: no server running");
}
