//! Starts and stops each program that the benchmark compares.

use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::arena::Arena;
use crate::contender::{Contender, baseline};
use crate::poller;

/// Both give the headers that walpost gives, but for its position.
const ROUTER: &str = "
    table.include.list=public.outbox
    publication.name=walpost
    publication.autocreate.mode=disabled
    transforms.outbox.table.field.event.id=event_id
    transforms.outbox.table.field.event.key=key
    transforms.outbox.route.by.field=topic
    transforms.outbox.table.fields.additional.placement=aggregate_version:header:aggregate-version";
const TUNED: &str = "
    extended.headers.enabled=false
    max.batch.size=32768
    max.queue.size=131072
    max.queue.size.in.bytes=134217728
    producer.override.batch.size=1000000";
const FOR_A_BACKLOG: &str = "poll.interval.ms=20\nproducer.override.linger.ms=20";
const FOR_LATENCY: &str = "poll.interval.ms=1\nproducer.override.linger.ms=0";

/// What a contender is to read, and where to.
pub struct Course<'a> {
    pub slot: &'a str,
    pub publication: &'a str,
    pub brokers: &'a str,
    pub prefix: &'a str,
    /// It ends at this position of the WAL, which is past the last row.
    pub end: Option<&'a str>,
}

pub enum Entrant<'a> {
    Process(Child),
    Connector(&'a harness::Connect, String),
}

/// What is not timed.
pub fn prepare(contender: Contender, arena: &Arena, Course { slot, publication, .. }: &Course) {
    if contender.is_walpost() {
        arena.init(&["--slot", slot, "--publication", publication]);
    }
}

pub fn start<'a>(contender: Contender, arena: &'a Arena, course: &Course) -> Entrant<'a> {
    let &Course { slot, publication, brokers, prefix, end } = course;
    let url = arena.db.url.as_str();
    let mut command;
    match contender {
        Contender::Tuned | Contender::Defaults => {
            let pace = if end.is_some() { FOR_A_BACKLOG } else { FOR_LATENCY };
            let tuning = if contender == Contender::Tuned {
                format!("{TUNED}\n{pace}")
            } else {
                String::new()
            };
            let (worker, name) =
                (arena.worker(contender == Contender::Tuned), harness::unique("connector"));
            let own = format!(
                "slot.name={slot}
                     producer.override.bootstrap.servers={brokers}
                     transforms.outbox.route.topic.replacement={prefix}${{routedByValue}}"
            );
            worker.add(&name, &[ROUTER, &tuning, &own].join("\n"));
            return Entrant::Connector(worker, name);
        }
        Contender::AtLeastOnce
        | Contender::ExactlyOnce
        | Contender::BaselineAtLeastOnce
        | Contender::BaselineExactlyOnce => {
            let binary = baseline().filter(|_| contender.is_baseline());
            command = Command::new(binary.as_deref().unwrap_or(env!("CARGO_BIN_EXE_walpost")));
            command.args([
                "run",
                "--database-url",
                url,
                "--brokers",
                brokers,
                "--topic-prefix",
                prefix,
            ]);
            command.args(["--slot", slot, "--publication", publication, "--log-level", "warn"]);
            let is_exactly_once =
                matches!(contender, Contender::ExactlyOnce | Contender::BaselineExactlyOnce);
            command.args(is_exactly_once.then_some("--delivery=exactly-once"));
            command.args(end.map(|_| "--until-caught-up")).args(&arena.flags);
        }
        Contender::Poller => {
            command = Command::new(std::env::current_exe().unwrap());
            command.args([poller::ROLE, url, brokers, prefix]).args(end);
        }
        Contender::Recvlogical => {
            command = arena.postgres.program("pg_recvlogical");
            command.args([
                "-d",
                url,
                "--slot",
                slot,
                "--start",
                "--no-loop",
                "--endpos",
                end.unwrap(),
            ]);
            command.args(["-f", "/dev/null", "-F", "0", "-o", "proto_version=1"]);
            command.args(["-o", &format!("publication_names={publication}")]);
        }
        Contender::Limit => {
            // The function keeps its whole result, which must not go to disk.
            let sql = format!(
                    "SET work_mem = '2047MB'; SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
                     '{slot}', NULL, NULL, 'proto_version', '1', 'publication_names', '{publication}')"
                );
            command = arena.postgres.program("psql");
            command.args(["-X", "-d", url, "-c", &sql]);
        }
    }
    Entrant::Process(command.stdout(Stdio::null()).spawn().unwrap())
}

impl Entrant<'_> {
    pub fn pid(&self) -> Pid {
        match self {
            Self::Process(child) => Pid::from_raw(child.id() as i32),
            Self::Connector(worker, _) => worker.pid(),
        }
    }
}

impl Drop for Entrant<'_> {
    fn drop(&mut self) {
        let pid = self.pid();
        match self {
            Self::Process(child) => {
                if child.try_wait().unwrap().is_none() {
                    kill(pid, Signal::SIGTERM).unwrap();
                    child.wait().unwrap();
                }
            }
            Self::Connector(..) if std::thread::panicking() => {}
            Self::Connector(worker, name) => worker.remove(name),
        }
    }
}
