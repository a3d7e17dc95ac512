//! Starts and stops each program that the benchmark compares.

use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::link::Link;
use crate::testbed::Testbed;
use crate::tool::{Tool, baseline};
use crate::{poller, raw_reader};

/// With these settings Debezium sends the same headers as walpost, except `walpost-position`.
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

pub const MESSAGES: &[&str] = &["--table", "outbox", "--messages", "bench"];

/// What a tool reads, and where it sends the events.
pub struct RunSettings<'a> {
    pub slot: &'a str,
    pub publication: &'a str,
    pub link: Link,
    pub brokers: &'a str,
    pub prefix: &'a str,
    /// The tool stops at this WAL position, which is after the last row. With `None` it keeps
    /// running.
    pub end: Option<&'a str>,
    /// For `walpost run`.
    pub flags: &'a [&'a str],
}

pub enum RunningTool<'a> {
    Process(Child),
    Connector(&'a harness::Connect, String),
}

/// Does the setup that is not timed.
pub fn prepare(
    tool: Tool,
    testbed: &Testbed,
    RunSettings { slot, publication, flags, .. }: &RunSettings,
) {
    if tool.is_walpost() {
        let sources = if *flags == MESSAGES { MESSAGES } else { &[] };
        testbed.init(&[&["--slot", slot, "--publication", publication], sources].concat());
    }
}

pub fn start<'a>(tool: Tool, testbed: &'a Testbed, settings: &RunSettings) -> RunningTool<'a> {
    let &RunSettings { slot, publication, link, brokers, prefix, end, flags } = settings;
    let (url, (host, port)) = (&*testbed.url(link), testbed.address(link));
    let mut command;
    match tool {
        Tool::DebeziumTuned | Tool::DebeziumDefaults => {
            let pace = if end.is_some() { FOR_A_BACKLOG } else { FOR_LATENCY };
            let tuning = if tool == Tool::DebeziumTuned {
                format!("{TUNED}\n{pace}")
            } else {
                String::new()
            };
            let (worker, name) =
                (testbed.worker(tool == Tool::DebeziumTuned), harness::unique("connector"));
            let own = format!(
                "slot.name={slot}
                     database.hostname={host}
                     database.port={port}
                     producer.override.bootstrap.servers={brokers}
                     transforms.outbox.route.topic.replacement={prefix}${{routedByValue}}"
            );
            worker.add(&name, &[ROUTER, &tuning, &own].join("\n"));
            return RunningTool::Connector(worker, name);
        }
        Tool::AtLeastOnce
        | Tool::ExactlyOnce
        | Tool::BaselineAtLeastOnce
        | Tool::BaselineExactlyOnce => {
            let binary = baseline().filter(|_| tool.is_baseline());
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
            let is_exactly_once = matches!(tool, Tool::ExactlyOnce | Tool::BaselineExactlyOnce);
            command.args(is_exactly_once.then_some("--delivery=exactly-once"));
            command.args(end.map(|_| "--until-caught-up")).args(flags).args(&testbed.flags);
        }
        Tool::Poller => {
            command = Command::new(std::env::current_exe().unwrap());
            command.args([poller::SUBCOMMAND, url, brokers, prefix]).args(end);
        }
        Tool::RawReader => {
            let (window, pause) = link.best_pace();
            let server = match link {
                Link::Unix => format!("{host}/.s.PGSQL.{port}"),
                _ => format!("{host}:{port}"),
            };
            command = Command::new(std::env::current_exe().unwrap());
            command.args([
                raw_reader::SUBCOMMAND,
                &server,
                &window.to_string(),
                &pause.as_micros().to_string(),
            ]);
            command.args([slot, publication, end.unwrap()]);
        }
        Tool::Recvlogical => {
            command = testbed.postgres.program("pg_recvlogical");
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
        Tool::DecodingOnly => {
            // The function keeps its whole result, which must not go to disk.
            let sql = format!(
                    "SET work_mem = '2047MB'; SELECT count(*) FROM pg_logical_slot_peek_binary_changes(
                     '{slot}', NULL, NULL, 'proto_version', '1', 'publication_names', '{publication}')"
                );
            command = testbed.postgres.program("psql");
            command.args(["-X", "-d", url, "-c", &sql]);
        }
    }
    RunningTool::Process(command.stdout(Stdio::null()).spawn().unwrap())
}

impl RunningTool<'_> {
    pub fn pid(&self) -> Pid {
        match self {
            Self::Process(child) => Pid::from_raw(child.id() as i32),
            Self::Connector(worker, _) => worker.pid(),
        }
    }
}

impl Drop for RunningTool<'_> {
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
