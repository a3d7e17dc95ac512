//! `walpost demo`: the real `init` and `run`, between a throwaway Postgres and a mock broker.

pub(super) mod command;
mod consumer;
mod scratch;
mod shop;

use std::path::PathBuf;
use std::time::Duration;

use rdkafka::error::KafkaError;
use rdkafka::mocking::MockCluster;

pub use self::scratch::ScratchPostgres;
use self::shop::{TOPIC, say};
use super::init::{self, PayloadType, Plan};
use crate::kafka::KafkaConfig;
use crate::model::error::{Error, Result};
use crate::model::event::Delivery;
use crate::model::pipeline::{Pipeline, Tables};
use crate::model::poison::PoisonRules;
use crate::pipeline::settings::RecordFlags;
use crate::postgres::{ConnInfo, Partman, connect};
use crate::run::{self, Config, Shutdown};
use crate::source::Layout;

pub(crate) async fn run(pg_bin: Option<PathBuf>, keep: bool, shutdown: &Shutdown) -> Result<()> {
    let postgres = ScratchPostgres::create(pg_bin, "")?;
    postgres.start()?;
    say(format_args!("Postgres: a throwaway server from {}", postgres.bin.display()))?;
    let broker = MockCluster::new(1).map_err(broker_failed)?;
    broker.create_topic(TOPIC, 1, 1).map_err(broker_failed)?;
    let brokers = broker.bootstrap_servers();
    say(format_args!(
        "Kafka:    librdkafka's built-in mock broker, not Apache Kafka, at {brokers}"
    ))?;

    // Nothing comes from the environment, so the demo can reach no server but its own.
    let socket = postgres.dir.display().to_string();
    let database =
        ConnInfo::parse("user=postgres", &|name| (name == "PGHOST").then(|| socket.clone()))?;
    let config = Config {
        pipeline: init(&database).await?,
        database,
        layout: Layout::native(),
        record_flags: RecordFlags::new(),
        kafka: KafkaConfig::new(Some(&brokers), None, &[])?,
        max_buffer: 16 << 20,
        until_caught_up: false,
        meters: Default::default(),
        rules: PoisonRules::default(),
        unconverted: Vec::new(),
        delivery: Delivery::AtLeastOnce,
        leader_timeout: Duration::from_secs(15),
        maintain_every: Some(Duration::from_secs(600)),
    };
    let arrivals = consumer::watch(&config.kafka, TOPIC)?;
    let streaming = run::run(&config, None, shutdown);
    tokio::pin!(streaming);
    tokio::select! {
        simulated = shop::simulate(&config.database, arrivals) => simulated?,
        stopped = &mut streaming => return stopped.and(Err(Error::transient("interrupted"))),
    }
    if keep {
        suggest(&postgres, &brokers)?;
    } else {
        shutdown.request();
    }
    streaming.await?;
    drop(postgres);
    say(format_args!("Cleaned up."))
}

async fn init(database: &ConnInfo) -> Result<Pipeline> {
    let mut db = connect(database).await?;
    let has_partman = Partman::find(&mut db).await?.is_some();
    db.close().await;
    let plan = Plan {
        pipeline: Pipeline {
            tables: Tables::One("outbox".parse().map_err(Error::usage)?),
            messages: None,
            publication: "walpost".parse().map_err(Error::usage)?,
            slot: "walpost".parse().map_err(Error::usage)?,
        },
        payload_type: PayloadType::Json,
        is_partitioned: has_partman,
        detach_after: None,
        drop_after: None,
        delete_after: None,
        time_column: None,
        time: Default::default(),
        lock_timeout: Duration::from_secs(10),
        failover: false,
        role: None,
        app_role: None,
        backfill: None,
        is_fresh: false,
        former_table_names: Vec::new(),
        merged: Vec::new(),
        layout: Layout::native(),
        record_flags: RecordFlags::new(),
        needs_a_table: false,
    };
    init::init(database, &plan).await?;
    let kind = match plan.is_partitioned {
        true => "partitioned by day",
        false => "a plain table, as pg_partman is not installed",
    };
    say(format_args!("Outbox:   {kind}\n"))?;
    Ok(plan.pipeline)
}

fn suggest(postgres: &ScratchPostgres, brokers: &str) -> Result<()> {
    let insert =
        r#"INSERT INTO outbox (topic, key, payload) VALUES ('orders', 'order-9', '{\"id\": 9}')"#;
    say(format_args!(
        "\nIt keeps running until Ctrl-C. In other terminals, try:\n\
         \n  kcat -C -b {brokers} -t {TOPIC} -f '%k %s [%h]\\n'\
         \n  psql -h '{}' -p 5432 -U postgres -d postgres -c \"{insert}\"\n",
        postgres.dir.display()
    ))
}

fn broker_failed(error: KafkaError) -> Error {
    Error::transient(format!("the mock broker failed: {error}"))
}
