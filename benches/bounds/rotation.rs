//! How soon events flow again once a refused secret has been replaced.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use harness::*;

use crate::table::{Row, Table};

/// How long an event waits before the new secret is there. walpost's pauses between tries grow meanwhile.
const OUTAGES: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(50)];
/// By then the broker has asked for a new login.
const UNTIL_REFUSED: Duration = Duration::from_secs(7);
const GOAL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
enum Secret {
    PostgresPassword,
    KafkaPassword,
    Certificate,
    Token,
}

struct Case {
    secret: Secret,
    outbox: Outbox<'static>,
    files: SecretFiles,
    kafka_user: &'static str,
}

pub fn measure(table: &mut Table) {
    for (secret, work) in [
        (Secret::PostgresPassword, "a password in `--database-url-file`"),
        (Secret::KafkaPassword, "a SCRAM password in `--kafka-config`"),
        (Secret::Certificate, "a client certificate for Kafka"),
        (Secret::Token, "a token from a command that was down"),
    ] {
        let mut users = SUPER_USERS.into_iter();
        let pauses = scope(|scope| {
            let mut start = |outage, mode| {
                let user = users.next().unwrap();
                scope.spawn(move || Case::new(secret, user).pause(mode, outage))
            };
            let cases = OUTAGES.map(|outage| MODES.map(|mode| start(outage, mode)));
            cases.map(|modes| modes.map(|case| case.join().unwrap()))
        });
        table.add(Row {
            work: &format!("{work}, after 5 and 50 s of refusals; at-least-once and exactly-once"),
            results: pauses.map(|[one, other]| format!("{one:.1?} and {other:.1?}")),
            goal: "events flow within 10 s",
            is_met: pauses.concat().iter().all(|&pause| pause < GOAL),
        });
    }
}

impl Case {
    fn new(secret: Secret, kafka_user: &'static str) -> Self {
        let outbox = Outbox::plain();
        outbox.postgres.require_password();
        ScramUsers(outbox.kafka).set_password(kafka_user, "hunter2");
        Self { secret, outbox, files: SecretFiles::new(), kafka_user }
    }

    fn pause(&self, mode: &[&str], outage: Duration) -> Duration {
        let (outbox, files) = (&self.outbox, &self.files);
        self.write_working_files("hunter2");
        let mut run = Walpost::new(&["run", "--database-url-file", &files.path("url")]);
        if let Secret::Token = self.secret {
            run = run.args(&["--kafka-token-command", &files.token_command(4)]);
        }
        let _running = run.args(&["--kafka-config", &files.path("kafka")]).args(mode).spawn();
        let mut reader = outbox.reader();
        outbox.insert(1..=1, 1);
        reader.wait_for(1);
        outbox.db.wait_for_slot();
        self.revoke();
        sleep(UNTIL_REFUSED);
        outbox.insert(2..=2, 1);
        sleep(outage);
        assert_eq!(outbox.records().len(), 1, "the old secret still works");
        self.write_working_files("hunter2-new");
        let since = Instant::now();
        reader.wait_for(2);
        since.elapsed()
    }

    fn revoke(&self) {
        match self.secret {
            Secret::PostgresPassword => self.outbox.sql(
                "ALTER ROLE postgres PASSWORD 'hunter2-new'; COMMIT;
                 SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'walpost'",
            ),
            Secret::KafkaPassword => {
                ScramUsers(self.outbox.kafka).set_password(self.kafka_user, "hunter2-new")
            }
            // A broker never checks a connection's certificate again, so walpost is given one that has no rights.
            Secret::Certificate => self.write_certificate("stranger"),
            Secret::Token => self.files.remove("user"),
        }
    }

    /// Writes files that work. `password` is the one that has been rotated, if any has.
    fn write_working_files(&self, password: &str) {
        let Self { outbox: Outbox { postgres, kafka, .. }, files, .. } = self;
        let of_postgres =
            if let Secret::PostgresPassword = self.secret { password } else { "hunter2" };
        files.write("url", postgres.url(&format!("postgres:{of_postgres}"), "postgres"));
        files.write("user", "admin");
        let properties = match self.secret {
            Secret::PostgresPassword => format!("bootstrap.servers={}", kafka.brokers()),
            Secret::KafkaPassword => ScramUsers(kafka).properties(self.kafka_user, password),
            Secret::Token => {
                format!("bootstrap.servers=SASL_PLAINTEXT://{}", kafka.reauthenticating_brokers())
            }
            Secret::Certificate => {
                self.write_certificate("admin");
                let (own, root) = (files.path("own.pem"), kafka.root_certificate());
                format!(
                    "bootstrap.servers=SSL://{}\nssl.ca.location={root}\nssl.certificate.location={own}\nssl.key.location={own}",
                    kafka.certificate_broker()
                )
            }
        };
        files.write("kafka", properties);
    }

    fn write_certificate(&self, user: &str) {
        let authority = self.outbox.kafka.authority();
        authority.issue("own", user, "", "ec", "sha256");
        self.files
            .write("own.pem", [authority.read("own.crt"), authority.read("own.key")].concat());
    }
}
