//! What the soak breaks.

use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use harness::*;
use nix::sys::signal::Signal;
use rdkafka::consumer::{BaseConsumer, Consumer};

use crate::event::ReceivedEvent;
use crate::logins::Logins;
use crate::pipeline::{Pipeline, create_topic, wait_for_slots};
use crate::servers::Servers;
use crate::writers::Writers;

/// A longer takeover is printed, with the standby's last lines.
const SLOW_TAKEOVER: Duration = Duration::from_secs(1);
/// `recover` reads the last hour of each topic, which late in a soak is millions of records.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    KillLeader,
    StopLeader,
    PauseLeader,
    CutConnections,
    SilenceConnections,
    CrashPostgres,
    KillBroker,
    FreezeBroker,
    RecreateTopic,
    RotateLogins,
    RenameTable,
    RegistryOutage,
    LoseSlot,
}

impl Fault {
    const WEIGHTS: [(Self, usize); 13] = [
        (Self::KillLeader, 7),
        (Self::StopLeader, 2),
        (Self::PauseLeader, 4),
        (Self::CutConnections, 5),
        (Self::SilenceConnections, 1),
        (Self::CrashPostgres, 2),
        (Self::KillBroker, 2),
        (Self::FreezeBroker, 2),
        (Self::RecreateTopic, 1),
        (Self::RotateLogins, 2),
        (Self::RenameTable, 2),
        (Self::RegistryOutage, 2),
        (Self::LoseSlot, 1),
    ];

    /// The faults that these servers can have, and how often each comes in one round.
    pub fn weights(servers: &Servers) -> Vec<(Self, usize)> {
        let is_possible =
            |&(fault, _): &_| fault != Self::RegistryOutage || servers.registry.is_some();
        Self::WEIGHTS.into_iter().filter(is_possible).collect()
    }

    /// Injects the fault once both pipelines have events in flight. Returns false, and does
    /// nothing, if the fault needs all three brokers and one is out of sync.
    pub fn inject(
        self,
        pipelines: &mut [Pipeline; 2],
        Servers { postgres, kafka, registry }: &Servers,
        writers: &Writers,
        logins: &mut Logins,
        random: &mut fastrand::Rng,
    ) -> bool {
        if matches!(
            self,
            Self::KillBroker
                | Self::FreezeBroker
                | Self::RecreateTopic
                | Self::RotateLogins
                | Self::LoseSlot
        ) && !is_in_sync(kafka)
        {
            return false;
        }
        let db = postgres.connect("postgres");
        sleep(Duration::from_millis(random.u64(..1_500)));
        if self == Self::RecreateTopic {
            recreate_topic(
                pipelines,
                &db,
                kafka,
                writers,
                Duration::from_millis(random.u64(..300)),
            );
            return true;
        }
        if self == Self::LoseSlot {
            writers.keeps_every_row.store(true, Ordering::Relaxed);
            writers.pause_for(|| wait_for_slots(pipelines, &db));
            sleep(Duration::from_millis(random.u64(..1_500)));
        }
        let mut leaders = [None; 2];
        wait_until("events are in flight in both modes", || {
            pipelines.iter_mut().for_each(Pipeline::check_alive);
            leaders = pipelines.each_ref().map(|pipeline| pipeline.busy_leader(&db));
            leaders.iter().all(Option::is_some)
        });
        let leaders = leaders.map(Option::unwrap);
        let signal = |signal| {
            pipelines
                .iter()
                .zip(leaders)
                .for_each(|(pipeline, leader)| pipeline.processes[leader].signal(signal));
        };
        // The pause is often longer than the leader's timeout and the brokers' session timeout.
        let (broker, pause) = (random.usize(..3), Duration::from_millis(random.u64(100..6_000)));
        match self {
            Self::KillLeader => {
                signal(Signal::SIGKILL);
                time_takeovers(pipelines, leaders, &db);
            }
            Self::StopLeader => signal(Signal::SIGTERM),
            Self::PauseLeader => {
                signal(Signal::SIGSTOP);
                sleep(pause);
                signal(Signal::SIGCONT);
            }
            Self::CutConnections => pipelines.iter().for_each(|pipeline| pipeline.proxy.cut()),
            Self::SilenceConnections => {
                pipelines.iter().for_each(|pipeline| pipeline.proxy.silence())
            }
            Self::CrashPostgres => {
                postgres.stop("immediate");
                postgres.server.start().unwrap();
            }
            Self::KillBroker => {
                kafka.kill(broker);
                kafka.start_broker(broker);
            }
            Self::FreezeBroker => {
                kafka.signal(broker, Signal::SIGSTOP);
                sleep(pause);
                kafka.signal(broker, Signal::SIGCONT);
            }
            Self::RotateLogins => {
                logins.rotate(&db, kafka, pipelines.each_ref().map(|pipeline| pipeline.proxy.port));
            }
            Self::RenameTable => {
                let table = db.value("SELECT relname FROM pg_class WHERE relname ~ '^outbox(_[0-9]+)?$' AND relnamespace = 'public'::regnamespace");
                db.execute(&format!("ALTER TABLE {table} RENAME TO outbox_{}", random.u64(..)));
            }
            Self::RegistryOutage => {
                restart_without_registry(pipelines, registry.as_ref().unwrap(), pause)
            }
            Self::LoseSlot => {
                lose_slots_and_recover(pipelines, &db, pause / 3);
                writers.keeps_every_row.store(false, Ordering::Relaxed);
            }
            Self::RecreateTopic => unreachable!("it is handled above"),
        }
        for (pipeline, leader) in pipelines.iter_mut().zip(leaders) {
            if matches!(self, Self::KillLeader | Self::StopLeader) {
                let exit = pipeline.processes.remove(leader).wait();
                assert_eq!(exit.code, (self == Self::StopLeader).then_some(0), "{}", exit.stderr);
                assert!(!exit.stderr.contains("has version"), "a false alarm: {}", exit.stderr);
                pipeline.processes.insert(leader, pipeline.spawn(leader));
            }
        }
        if self == Self::KillBroker {
            wait_until("Kafka has noticed", || !is_in_sync(kafka));
        }
        true
    }
}

/// Deleting a topic deletes its records, so the checker reads them first. The writers continue
/// while the topic is missing. The new topic then has no state for the leaders' producers.
fn recreate_topic(
    pipelines: &mut [Pipeline; 2],
    db: &Database,
    kafka: &Kafka,
    writers: &Writers,
    absence: Duration,
) {
    writers.pause_for(|| {
        wait_for_slots(pipelines, db);
        db.wait_until("NOT EXISTS (SELECT FROM walpost.parked)");
        for pipeline in pipelines.iter_mut() {
            kafka
                .reader(&pipeline.topics[0])
                .for_each(|record| pipeline.deleted.push(ReceivedEvent::of(&record)));
        }
        pipelines.iter().for_each(|pipeline| kafka.delete_topic(&pipeline.topics[0]));
    });
    sleep(absence);
    for pipeline in pipelines {
        create_topic(kafka, &pipeline.topics[0]);
    }
}

/// A process goes on with the schemas that it has, so only new processes notice the outage.
fn restart_without_registry(
    pipelines: &mut [Pipeline; 2],
    registry: &MockRegistry,
    outage: Duration,
) {
    registry.set_down(true);
    pipelines.iter_mut().for_each(Pipeline::kill_both);
    pipelines.iter_mut().for_each(Pipeline::start_both);
    wait_until("both leaders wait for the registry", || {
        pipelines.iter_mut().for_each(Pipeline::check_alive);
        let waits = |process: &Running| process.log().contains("all events wait");
        pipelines.iter().all(|pipeline| pipeline.processes.iter().any(waits))
    });
    sleep(outage);
    registry.set_down(false);
}

/// The writers go on throughout. `recover` needs `--force` in any pipeline that reads messages,
/// although the writers emit no message during this gap.
fn lose_slots_and_recover(pipelines: &mut [Pipeline; 2], db: &Database, gap: Duration) {
    pipelines.iter_mut().for_each(Pipeline::kill_both);
    for Pipeline { slot, .. } in &*pipelines {
        db.wait_until(&format!("NOT active FROM pg_replication_slots WHERE slot_name = '{slot}'"));
        db.execute(&format!("SELECT pg_drop_replication_slot('{slot}')"));
    }
    sleep(gap);
    let began = Instant::now();
    let recoveries =
        pipelines.each_ref().map(|pipeline| pipeline.command("recover").args(&["--force"]).spawn());
    for (pipeline, mut recovery) in pipelines.iter_mut().zip(recoveries) {
        let time_left = RECOVERY_TIMEOUT.saturating_sub(began.elapsed());
        wait_at_most(time_left, "recover has finished", || !recovery.is_running());
        recovery.wait().succeeds();
        pipeline.start_both();
    }
}

fn time_takeovers(pipelines: &mut [Pipeline; 2], killed: [usize; 2], db: &Database) {
    let (since, mut held) = (Instant::now(), Duration::ZERO);
    let stands_by = |pipeline: &Pipeline, leader: usize| {
        pipeline.processes[1 - leader]
            .log()
            .lines()
            .last()
            .is_some_and(|line| line.contains("standing by"))
    };
    let mut timed: Vec<_> =
        pipelines.iter_mut().zip(killed).filter(|(p, leader)| stands_by(p, *leader)).collect();
    wait_until("the standbys have taken over", || {
        timed.retain_mut(|(pipeline, leader)| {
            let slot_holder = pipeline.slot_holder(db);
            if slot_holder == Some(*leader) {
                held = since.elapsed();
            }
            let has_taken_over = slot_holder == Some(1 - *leader);
            pipeline.takeovers.extend(has_taken_over.then(|| since.elapsed()));
            if has_taken_over && since.elapsed() > SLOW_TAKEOVER {
                let log = pipeline.processes[1 - *leader].log();
                let last: Vec<_> = log.lines().rev().take(4).collect();
                let took = since.elapsed();
                println!("slow takeover: {took:?}, of which Postgres took {held:?}; {last:#?}");
            }
            !has_taken_over
        });
        timed.is_empty()
    });
}

fn is_in_sync(kafka: &Kafka) -> bool {
    let client: BaseConsumer = kafka.client_config().create().unwrap();
    client.fetch_metadata(None, Duration::from_secs(2)).is_ok_and(|metadata| {
        let mut partitions = metadata.topics().iter().flat_map(|topic| topic.partitions());
        metadata.brokers().len() == 3 && partitions.all(|partition| partition.isr().len() == 3)
    })
}

pub fn wait_until_in_sync(kafka: &Kafka) {
    wait_until("every replica is in sync", || is_in_sync(kafka));
}
