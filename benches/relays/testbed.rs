//! The servers, the table and the topics that every tool gets.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use harness::{Connect, Database, Kafka, Postgres, Walpost, block_on, free_port, unique};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;

use crate::link::{self, Link};
use crate::tool::{Tool, baseline};
use crate::topics::Topics;
use crate::{checker, delay_proxy};

const POSTGRES: &str = "
    shared_buffers = 1GB
    max_wal_size = 20GB
    autovacuum = off
    max_replication_slots = 20";

/// Debezium at its fastest on a backlog: see docs/performance.md.
const TUNED_WORKER: &str = "
    producer.enable.idempotence=true
    producer.max.in.flight.requests.per.connection=5
    producer.buffer.memory=268435456";

pub struct Testbed {
    pub tools: Vec<Tool>,
    pub runs: usize,
    /// For `walpost run`.
    pub flags: Vec<String>,
    workers: [OnceCell<Connect>; 2],
    warm: RefCell<BTreeSet<Tool>>,
    pub db: Database,
    pub postgres: Postgres,
    pub kafka: Kafka,
    /// The address of the same broker behind a proxy that adds five milliseconds.
    pub distant_broker: String,
    delayed_port: u16,
    admin: AdminClient<DefaultClientContext>,
}

impl Testbed {
    pub fn new(tools: Vec<Tool>, runs: usize, flags: Vec<String>, is_behind_veth: bool) -> Self {
        let (inner, outer) = (free_port(), free_port());
        let kafka = Kafka::start(
            1,
            &format!(
                "listeners=$listeners,FAR://127.0.0.1:{inner}
                 advertised.listeners=$listeners,FAR://127.0.0.1:{outer}
                 listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT,FAR:PLAINTEXT
                 log.segment.delete.delay.ms=0"
            ),
        );
        delay_proxy::start(outer, inner, Duration::from_millis(5));
        let postgres = if is_behind_veth {
            link::start_behind_veth(POSTGRES)
        } else {
            Postgres::start(POSTGRES)
        };
        let delayed_port = free_port();
        delay_proxy::start(delayed_port, postgres.port, Duration::from_millis(2));
        let testbed = Self {
            tools,
            runs,
            flags,
            workers: Default::default(),
            warm: RefCell::default(),
            db: postgres.connect("postgres"),
            admin: kafka.client_config().create().unwrap(),
            distant_broker: format!("127.0.0.1:{outer}"),
            delayed_port,
            postgres,
            kafka,
        };
        testbed.init(&["--no-partitions", "--payload-type", "text"]);
        // The poller's cursor.
        testbed.db.execute(
            "ALTER TABLE outbox ADD transaction_id xid8 NOT NULL DEFAULT pg_current_xact_id();
             CREATE INDEX ON outbox (transaction_id, id);
             CREATE TABLE cursors (name text PRIMARY KEY, transaction_id xid8, id bigint)",
        );
        testbed.drop_slot("walpost");
        testbed
    }

    /// The host, which may be the directory of a socket, and the port at which this link reaches Postgres.
    pub fn address(&self, link: Link) -> (&str, u16) {
        match link {
            Link::Loopback => ("127.0.0.1", self.postgres.port),
            Link::Unix => (self.postgres.server.dir.to_str().unwrap(), self.postgres.port),
            Link::Veth => (link::POSTGRES_ADDRESS, self.postgres.port),
            Link::Delayed => ("127.0.0.1", self.delayed_port),
        }
    }

    pub fn url(&self, link: Link) -> String {
        let (host, port) = self.address(link);
        format!("host={host} port={port} user=postgres dbname=postgres")
    }

    pub fn init(&self, flags: &[&str]) {
        // An earlier build would refuse a newer schema.
        let init = ["init", "--database-url", &self.url(Link::Unix)];
        let init =
            baseline().map_or_else(|| Walpost::new(&init), |binary| Walpost::at(&binary, &init));
        init.args(flags).finish().succeeds();
    }

    /// A Connect worker keeps running after its first use, so that its JIT compiler stays warm.
    pub fn worker(&self, is_tuned: bool) -> &Connect {
        self.workers[usize::from(is_tuned)].get_or_init(|| match is_tuned {
            true => Connect::with_java_options(
                &self.kafka,
                &self.postgres,
                &["-Xmx1G", "-XX:+UseParallelGC"],
                TUNED_WORKER,
            ),
            false => Connect::start(&self.kafka, &self.postgres, ""),
        })
    }

    /// Returns true the first time for a tool that needs an uncounted run to warm up a JIT
    /// compiler, either its own or the broker's.
    pub fn needs_warm_up(&self, tool: Tool) -> bool {
        (tool.is_debezium() || tool.is_walpost()) && self.warm.borrow_mut().insert(tool)
    }

    pub fn drop_slot(&self, name: &str) {
        self.db.wait_until(&format!(
            "NOT active FROM pg_replication_slots WHERE slot_name = '{name}'"
        ));
        self.db.execute(&format!(
            "SELECT pg_drop_replication_slot('{name}'); DELETE FROM walpost.pipelines WHERE slot = '{name}'"
        ));
    }

    pub fn create_topics(&self, count: u32) -> Topics {
        let prefix = unique("run") + ".";
        let names: Vec<_> = (0..count).map(|number| format!("{prefix}t{number}")).collect();
        let partitions = if count == 1 { 6 } else { 1 };
        let new: Vec<_> = names
            .iter()
            .map(|name| NewTopic::new(name, partitions, TopicReplication::Fixed(1)))
            .collect();
        let created = block_on(self.admin.create_topics(&new, &AdminOptions::new())).unwrap();
        assert!(created.iter().all(Result::is_ok), "{created:?}");
        let topics = Topics { prefix, names, partitions };
        checker::wait_for_records(&self.kafka, &topics, 0);
        topics
    }

    pub fn delete_topics(&self, topics: Topics) {
        let names: Vec<_> = topics.names.iter().map(String::as_str).collect();
        block_on(self.admin.delete_topics(&names, &AdminOptions::new())).unwrap();
    }
}
