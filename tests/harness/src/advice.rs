//! Follows the advice that walpost has printed, exactly as it is printed.
//!
//! ```text
//! refused.advice().follow(&db).succeeds();
//! refused.advice().choosing("is a copy").env("BROKERS", &brokers).follow(&db).succeeds();
//! refused.advice().follow_to_the_end(&db);
//! let running = refused.advice().spawn(&db);
//! doctor.advice_about("has no primary key").follow(&db);
//! ```
//!
//! A command goes to `sh -c`, with walpost on the `PATH` and the environment of the command that
//! gave the advice. SQL goes to the database. A step in prose is passed over, so the test must take
//! it first.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::database::Database;
use crate::environment::installed;
use crate::kafka::java_command;
use crate::process::{Exit, Running, Walpost, binary};

/// A line's command begins with one of these, at its start or after a lead-in.
const PROGRAMS: [&str; 5] =
    ["walpost ", "psql ", "keytool ", "kafka-topics.sh ", "kafka-configs.sh "];

/// Kafka's jars come without the scripts that start these classes.
const KAFKA_TOOLS: [(&str, &str); 2] = [
    ("kafka-topics.sh", "org.apache.kafka.tools.TopicCommand"),
    ("kafka-configs.sh", "kafka.admin.ConfigCommand"),
];

const UNTIL_CAUGHT_UP: &str = "WALPOST_UNTIL_CAUGHT_UP";

enum Step {
    Command(String),
    Sql(String),
}

pub struct Advice {
    /// The alternatives. Each is a `Next:` or `Or:` line and its `Then:` lines, without those labels.
    ways: Vec<Vec<String>>,
    environment: Vec<(OsString, OsString)>,
}

impl Exit {
    /// The last advice on stderr, or else on stdout.
    #[track_caller]
    pub fn advice(&self) -> Advice {
        let last = |text: &'_ str| text.rfind("Next: ").map(|start| text[start..].to_owned());
        let text = last(&self.stderr).or(last(&self.stdout));
        self.advice_in(&text.unwrap_or_else(|| panic!("no advice in {self:?}")))
    }

    /// The advice that follows this text, where there is advice about several things.
    #[track_caller]
    pub fn advice_about(&self, cause: &str) -> Advice {
        let both = format!("{}\n{}", self.stdout, self.stderr);
        let after =
            both.split_once(cause).and_then(|(_, rest)| Some(&rest[rest.find("Next: ")?..]));
        self.advice_in(after.unwrap_or_else(|| panic!("no advice about {cause:?} in:\n{both}")))
    }

    fn advice_in(&self, text: &str) -> Advice {
        let mut ways = Vec::<Vec<String>>::new();
        for line in text.lines() {
            match (line.trim().split_once(": "), ways.last_mut()) {
                (Some(("Next", step)), None) | (Some(("Or", step)), _) => {
                    ways.push(vec![step.into()])
                }
                (Some(("Then", step)), Some(way)) => way.push(step.into()),
                _ => break,
            }
        }
        let mut environment = self.environment.clone();
        environment.retain(|(name, _)| name != UNTIL_CAUGHT_UP);
        Advice { ways, environment }
    }
}

impl Advice {
    /// Takes the alternative whose first line has this text. Without this call the first one is taken.
    #[track_caller]
    pub fn choosing(mut self, lead_in: &str) -> Self {
        let way = self.ways.iter().position(|way| way[0].contains(lead_in));
        self.ways.drain(..way.unwrap_or_else(|| panic!("no {lead_in:?} in {:#?}", self.ways)));
        self
    }

    /// Sets a variable that the advice asks for, such as `BROKERS` or `PGPASSWORD`.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Takes every step. Each must succeed, except that the last one's exit is left to the caller.
    /// A `walpost run` ends once it has caught up.
    #[track_caller]
    pub fn follow(self, db: &Database) -> Exit {
        match self.all_but_the_last(db) {
            Step::Command(line) => self.catching_up(&line).finish(),
            Step::Sql(sql) => {
                execute(db, &sql);
                let (stdout, stderr) = Default::default();
                Exit { code: Some(0), stdout, stderr, environment: self.environment }
            }
        }
    }

    /// Follows this advice, and then any that the last step prints, until a step prints none. That one
    /// must succeed.
    #[track_caller]
    pub fn follow_to_the_end(self, db: &Database) -> Exit {
        let mut exit = self.follow(db);
        for _ in 0..8 {
            if !exit.stdout.contains("Next: ") && exit.code == Some(0) {
                return exit;
            }
            exit = exit.advice().follow(db);
        }
        panic!("the advice goes round in circles: {exit:?}");
    }

    /// Takes every step, and leaves the last one running.
    #[track_caller]
    pub fn spawn(self, db: &Database) -> Running {
        match self.all_but_the_last(db) {
            Step::Command(line) => self.shell(&line).spawn(),
            Step::Sql(sql) => panic!("the advice ends with {sql}"),
        }
    }

    #[track_caller]
    fn all_but_the_last(&self, db: &Database) -> Step {
        let mut steps: Vec<_> = self.ways[0].iter().filter_map(|line| step(line)).collect();
        let last = steps.pop().unwrap_or_else(|| panic!("nothing to run in {:#?}", self.ways[0]));
        for step in steps {
            match step {
                Step::Command(line) => _ = self.catching_up(&line).finish().succeeds(),
                Step::Sql(sql) => execute(db, &sql),
            }
        }
        last
    }

    fn catching_up(&self, line: &str) -> Walpost {
        self.shell(line).env(UNTIL_CAUGHT_UP, "true")
    }

    fn shell(&self, line: &str) -> Walpost {
        eprintln!("following the advice: {line}");
        let shell = Walpost::at("/bin/sh", &["-c", &format!("exec {line}")]);
        symlink(binary(), shell.home().join("walpost")).unwrap();
        for (name, class) in KAFKA_TOOLS.iter().filter(|(name, _)| line.starts_with(name)) {
            let java: Vec<_> =
                java_command(class, &[]).iter().map(|word| format!("'{word}'")).collect();
            let script = shell.home().join(name);
            fs::write(&script, format!("#!/bin/sh\nexec {} \"$@\"\n", java.join(" "))).unwrap();
            fs::set_permissions(script, Permissions::from_mode(0o755)).unwrap();
        }
        let (home, postgres) = (shell.home().display(), installed("WALPOST_PG_BIN"));
        let path = format!("{home}:{}:{}", postgres.display(), std::env::var("PATH").unwrap());
        let shell = self.environment.iter().fold(shell, |shell, (name, value)| {
            shell.env(name.to_str().unwrap(), value.to_str().unwrap())
        });
        shell.env("PATH", &path)
    }
}

/// Sends each statement by itself, as psql would, because some cannot run in a transaction.
#[track_caller]
fn execute(db: &Database, sql: &str) {
    eprintln!("following the advice: {sql}");
    let mut statement = String::new();
    for part in sql.split_inclusive(';') {
        statement.push_str(part);
        if ["'", "\"", "$$"].iter().all(|quote| statement.matches(quote).count() % 2 == 0) {
            db.execute(&std::mem::take(&mut statement));
        }
    }
    db.execute(&statement);
}

/// What follows the line's lead-in, unless the line is prose.
fn step(line: &str) -> Option<Step> {
    let starts = [0].into_iter().chain(line.match_indices(": ").map(|(at, _)| at + 2));
    starts.map(|start| &line[start..]).find_map(|rest| {
        let keyword = rest.split([' ', ';']).next().unwrap();
        if PROGRAMS.iter().any(|program| rest.starts_with(program)) {
            Some(Step::Command(rest.into()))
        } else if keyword.bytes().all(|b| b.is_ascii_uppercase()) && rest.ends_with(';') {
            Some(Step::Sql(rest.into()))
        } else {
            None
        }
    })
}
