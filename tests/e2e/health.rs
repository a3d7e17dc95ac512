//! The one state of a pipeline, in each place that shows it.

use harness::*;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

fn status(outbox: &Outbox, flags: &[&str]) -> Exit {
    outbox.status(&["--no-age"]).args(flags).finish()
}

fn health(outbox: &Outbox) -> Value {
    status(outbox, &["--json"]).report()["health"].clone()
}

#[track_caller]
fn wait_for_health(outbox: &Outbox, state: &str, waiting_for: Option<&str>) -> Value {
    let is_reached = |health: &Value| {
        json!([health["state"], health["waiting_for"]]) == json!([state, waiting_for])
    };
    let mut found = Value::Null;
    wait_until(&format!("status says {state} {waiting_for:?}"), || {
        found = health(outbox);
        is_reached(&found)
    });
    found
}

fn own_health(walpost: &Listening) -> Value {
    serde_json::from_str::<Value>(&walpost.get("/status").1).unwrap()["health"].clone()
}

fn recorded(outbox: &Outbox) -> String {
    outbox.db.value("SELECT convert_from(details, 'UTF8') FROM walpost.troubles")
}

#[test]
fn everything_shows_the_wait_for_a_misspelt_topic_until_one_command_ends_it() {
    let mut outbox = Outbox::plain();
    let (meant, misspelt) = (outbox.topic.clone(), format!("X{}", outbox.topic));
    let mut leader = outbox.listening(&[]);
    leader.wait_for_state(200, "streaming");
    let standby = outbox.listening(&[]);
    outbox.insert(1..=2, 1);
    outbox
        .sql(&format!("INSERT INTO outbox (topic, key, payload) VALUES ('{misspelt}', 'k0', '3')"));
    outbox.insert(4..=5, 1);

    let waiting = wait_for_health(&outbox, "waiting", Some("topic"));
    let (state, cause) =
        (format!("waiting for topic {misspelt:?}"), waiting["cause"].as_str().unwrap());
    assert!(
        cause.contains(&format!("does not exist, and the nearest name is {meant:?}")),
        "{cause}"
    );
    assert_eq!(leader.get("/readyz"), (503, format!("{state}\n")));
    leader.process.wait_for_log(" state=\"waiting\" waiting_for=\"topic\"");
    leader.process.wait_for_log(cause);
    for walpost in [&leader, &standby] {
        walpost.wait_for("waiting topic", |value| value == 1.0);
        assert_eq!(
            ["state waiting", "state streaming"].map(|name| walpost.metric(name)),
            [Some(1.0), Some(0.0)]
        );
        let (own, page) = (own_health(walpost), walpost.get("/").1);
        assert!(
            ["state", "topic", "since", "position", "cause"]
                .iter()
                .all(|field| own[field] == waiting[field]),
            "{own}"
        );
        assert!(
            page.contains("\"bad\" id=\"state\">waiting for topic")
                && page.contains("walpost redirect"),
            "{page}"
        );
    }
    standby.wait_for_state(200, "standby");
    let (doctor, failed) = (outbox.command("doctor", &[]).finish(), status(&outbox, &[]));
    for exit in [&doctor, &failed] {
        assert!(
            exit.exits(1, &[]).stdout.contains(&state) && exit.stdout.contains(cause),
            "{exit:?}"
        );
    }
    assert!(!recorded(&outbox).contains(&outbox.kafka.brokers()));

    // The next leader goes on with the same wait.
    leader.process.terminate().succeeds();
    standby.wait_for_state(503, &state);
    assert_eq!(own_health(&standby)["since"], waiting["since"]);

    assert!(failed.next().starts_with(&format!("if {meant:?} was meant")), "{failed:?}");
    let advice = failed.advice().env("BROKERS", &outbox.kafka.brokers());
    advice.follow(&outbox.db).succeeds();
    wait_for_health(&outbox, "streaming", None);
    standby.wait_for_state(200, "streaming");
    outbox.db.wait_for_slot();
    outbox.assert_delivered(AT_LEAST_ONCE, 5);
    outbox.db.wait_until("NOT EXISTS (TABLE walpost.troubles)");
    assert!(!outbox.command("doctor", &[]).finish().succeeds().stdout.contains(&misspelt));
    assert_eq!(outbox.verify(&["--json", "--topic", &meant]).json()["counts"]["delivered"], 5);
    outbox.topic = misspelt;
    assert!(!outbox.kafka.topics().contains(&outbox.topic));
}

#[test]
fn a_halt_outlasts_its_process_with_advice_that_works() {
    for (mode, way) in [(AT_LEAST_ONCE, "kafka-configs.sh"), (EXACTLY_ONCE, "without it")] {
        let mut outbox = Outbox::limited();
        outbox.insert_versions("other", 1..=1, 1);
        outbox.insert_versions("secret", 1..=3, 2);
        let first = event_id("other", 1);
        let halted = outbox.catch_up(&[mode, &["--skip-event", &first]].concat());
        let cause = health(&outbox)["cause"].as_str().unwrap().to_owned();
        halted.exits(3, &[&cause, &event_id("secret", 2)]);

        let verify = outbox.verify(&[]);
        let failed = status(&outbox, &[]);
        for exit in [&failed, &outbox.command("doctor", &[]).finish(), &verify] {
            assert!(exit.exits(1, &[]).stdout.contains("halted since 2"), "{exit:?}");
            assert!(format!("{exit:?}").contains(&event_id("secret", 2)), "{exit:?}");
        }
        assert!(
            verify.stdout.contains("held up in the slot") && !verify.stdout.contains("on its way")
        );

        outbox.sql("CREATE ROLE watcher LOGIN");
        let own_url =
            std::mem::replace(&mut outbox.db.url, outbox.postgres.url("watcher", "postgres"));
        let watched = status(&outbox, &[]);
        assert!(
            watched.exits(1, &["REPLICATION"]).stdout.contains("halted since")
                && !format!("{watched:?}").contains("key \\\"secret")
        );
        outbox.db.url = own_url;

        assert!(failed.stderr.contains(&format!("--skip-event {first}")), "{failed:?}");
        let advice = failed.advice().choosing(way).env("BROKERS", &outbox.kafka.brokers());
        advice.follow(&outbox.db).succeeds();
        let expected: &[u32] = if mode == AT_LEAST_ONCE { &[1, 2, 3] } else { &[1, 3] };
        assert_eq!(versions_of("secret", &outbox.records(), mode), expected);
        assert_eq!(outbox.db.value("SELECT count(*) FROM walpost.troubles"), "0");
        assert!(status(&outbox, &[]).succeeds().stdout.contains("waiting for a leader"));
    }
}

#[test]
fn a_wait_for_kafka_is_recorded_without_its_address_and_ends_on_an_idle_leader() {
    let kafka = Kafka::start(1, "");
    let outbox = Outbox::plain_on(Postgres::start(""), &kafka);
    let leader = outbox.listening(&[]);
    outbox.insert(1..=1, 1);
    outbox.db.wait_for_slot();
    kafka.signal(0, Signal::SIGSTOP);
    leader.wait_for_state(503, "waiting for Kafka");
    kafka.signal(0, Signal::SIGCONT);
    leader.wait_for_state(200, "streaming");
    wait_for_health(&outbox, "streaming", None);

    kafka.kill(0);
    wait_for_health(&outbox, "waiting", Some("kafka"));
    assert_eq!(leader.get("/readyz"), (503, "waiting for Kafka\n".into()));
    wait_until("the log has the address in this outage", || {
        let log = leader.process.log();
        log.rsplit_once("events flow again").is_some_and(|(_, end)| end.contains(&kafka.brokers()))
    });
    assert!(!recorded(&outbox).contains("127.0.0.1"));
    kafka.start_broker(0);
    leader.wait_for_state(200, "streaming");
    wait_for_health(&outbox, "streaming", None);
}

#[test]
fn a_leader_that_breaks_or_cannot_reconnect_records_why_and_a_mistaken_start_does_not() {
    let outbox = Outbox::plain();
    outbox.insert(1..=2, 1);
    outbox.catch_up(&["--payload-column", "absent"]).exits(4, &[]);
    status(&outbox, &[]).succeeds();
    outbox.catch_up_over_sasl("PLAIN", "wrong").finish().exits(4, &[]);
    assert_eq!(health(&outbox)["state"], "broken");
    assert!(!recorded(&outbox).contains(&outbox.kafka.secure_broker()));

    outbox.sql("CREATE ROLE relay LOGIN REPLICATION");
    let url = outbox.postgres.url("relay", "postgres");
    let leader =
        Walpost::new(&["run", "--database-url", &url, "--brokers", &outbox.kafka.brokers()])
            .spawn();
    wait_for_health(&outbox, "streaming", None);
    // An ordinary login still works, so the leader can say why it waits.
    outbox.sql("GRANT postgres TO relay; ALTER ROLE relay NOREPLICATION; SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots");
    wait_for_health(&outbox, "waiting", Some("postgres"));
    leader.terminate().succeeds();
    outbox.insert(3..=3, 1);
    let failed = status(&outbox, &[]);
    let advice = failed.exits(1, &["now no walpost run holds the slot"]).advice();
    advice.env("BROKERS", &outbox.kafka.brokers()).follow(&outbox.db).succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 3);
    status(&outbox, &[]).succeeds();
}

#[test]
fn pipelines_with_one_slot_name_have_different_labels_which_last() {
    let mut outboxes = [(); 2].map(|()| Outbox::plain());
    let label = |walpost: &Listening| {
        walpost.wait_for("postgres_up", |up| up == 1.0);
        let metrics = walpost.get("/metrics").1;
        let label = metrics.split_once("pipeline=\"").unwrap().1[..8].to_owned();
        let labels =
            [&format!("pipeline=\"{label}\""), "database=\"postgres\"", "slot=\"walpost\""];
        let mut series = metrics.lines().filter(|line| !line.starts_with('#'));
        assert!(series.all(|line| labels.iter().all(|label| line.contains(label))), "{metrics}");
        label
    };
    let [one, other] = outboxes.each_ref().map(|outbox| outbox.listening(&[]));
    let first = label(&one);
    assert_ne!(first, label(&other));

    outboxes[0].postgres.stop("fast");
    one.wait_for("postgres_up", |up| up == 0.0);
    assert!(one.get("/metrics").1.contains(&first));
    drop(one);
    let outbox = &mut outboxes[0];
    outbox.postgres.server.start().unwrap();
    outbox.db = outbox.postgres.connect("postgres");
    outbox.drop_slot();
    outbox.recover(&[]).succeeds();
    assert_eq!(status(outbox, &["--json"]).json()["pipeline"], *first);
}

#[test]
fn doctor_only_warns_of_parked_keys_and_of_a_topic_whose_event_was_skipped() {
    let outbox = Outbox::limited();
    let absent = unique("absent");
    outbox.sql(&format!(
        "INSERT INTO outbox (event_id, topic) VALUES ('{}', '{absent}')",
        event_id("k", 9)
    ));
    outbox.insert_versions("k", 1..=2, 1);
    outbox.command("doctor", &[]).finish().exits(1, &["found 1 problem"]);
    outbox.catch_up(&[PARK, &["--skip-event", &event_id("k", 9)]].concat()).succeeds();
    let doctor = outbox.command("doctor", &[]).finish();
    assert!(doctor.succeeds().stdout.contains("no longer hold up the stream"), "{doctor:?}");
    let list = doctor.advice_about("with parked events: 1").follow(&outbox.db);
    assert!(list.succeeds().stdout.contains("too large"), "{list:?}");
    outbox.raise_limit();
    outbox.parked(&["retry", "--all"]).succeeds();
    doctor.advice_about("waiting for a leader").follow(&outbox.db).succeeds();
    assert_eq!(versions_of("k", &outbox.records(), AT_LEAST_ONCE), [1, 2]);
}

#[test]
fn a_stream_that_waits_to_park_an_event_is_not_streaming() {
    let outbox = Outbox::limited();
    let (leader, locker) = (outbox.listening(PARK), outbox.postgres.connect("postgres"));
    leader.wait_for_state(200, "streaming");
    locker.execute("BEGIN; LOCK walpost.parked IN SHARE MODE");
    outbox.insert_versions("k", 1..=1, 1);
    leader.wait_for_state(503, "waiting for Postgres");
    assert!(own_health(&leader)["cause"].as_str().unwrap().contains("slow with parked events"));
    locker.execute("COMMIT");
    leader.wait_for_state(200, "streaming");
}
