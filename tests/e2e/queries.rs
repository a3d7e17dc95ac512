//! What walpost's queries send to Postgres, and how they read the outbox back.

use std::collections::BTreeMap;
use std::fs;

use harness::*;
use serde_json::Value;

const SECRET: &str = "swordfish";

/// Makes every change to a parked event fail.
const REFUSE_WRITES: &str = "
    CREATE OR REPLACE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN RAISE 'refused %', TG_OP; END $$;
    CREATE TRIGGER refuse BEFORE INSERT OR UPDATE ON walpost.parked FOR EACH ROW EXECUTE FUNCTION refuse()";

#[test]
fn a_parked_payload_stays_out_of_the_servers_log_when_its_statement_fails() {
    let outbox = Outbox::limited();
    outbox.sql("ALTER DATABASE postgres SET log_parameter_max_length_on_error = -1");
    outbox.sql(REFUSE_WRITES);
    outbox.sql(&format!(
        "INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'k', to_json(repeat('{SECRET}', 5000)))"
    ));
    let mut walpost = outbox.run(PARK).spawn();
    walpost.wait_for_log("refused INSERT");
    outbox.sql("DROP TRIGGER refuse ON walpost.parked");
    outbox.db.wait_until("EXISTS (SELECT FROM walpost.parked)");
    walpost.terminate().succeeds();

    outbox.sql(REFUSE_WRITES);
    let replacement = outbox.postgres.server.dir.join("replacement");
    fs::write(&replacement, SECRET).unwrap();
    let position = outbox.db.value("SELECT position FROM walpost.parked");
    let file = replacement.to_str().unwrap();
    outbox
        .parked(&["replace", "--event-id", &position, "--payload-file", file])
        .exits(5, &["refused UPDATE"]);

    let log = outbox.postgres.log();
    for statement in ["walpost.write_parking(", "walpost.decide("] {
        assert!(log.contains(statement), "the failure of {statement} was not logged:\n{log}");
    }
    for spelling in [SECRET.to_owned(), hex::encode(SECRET)] {
        assert!(!log.contains(&spelling), "the log has the payload:\n{log}");
    }
}

#[test]
fn a_column_of_any_type_is_read_from_the_table_as_the_stream_spells_it() {
    let outbox = Outbox::plain();
    outbox.sql(
        "CREATE TYPE pair AS (a int, b int); CREATE TYPE mood AS ENUM ('calm');
         ALTER TABLE outbox ADD flag bool, ADD padded char(4), ADD pair pair, ADD mood mood,
                            ADD address inet, ADD list int[], ADD absent text, ADD broken text;
         CREATE CAST (bytea AS text) WITHOUT FUNCTION",
    );
    outbox.sql(
        r"INSERT INTO outbox (topic, flag, padded, pair, mood, address, list, broken)
          VALUES ($topic, true, 'a', '(,)', 'calm', '10.0.0.1', '{1,NULL}', '\xff'::bytea::text)",
    );
    let headers = ["flag", "padded", "pair", "mood", "address", "list", "absent"]
        .map(|column| format!("--header={column}={column}"));
    let mut flags = vec!["--key-column", "broken"];
    flags.extend(headers.iter().map(String::as_str));
    outbox.catch_up(&flags).succeeds();
    outbox.replay(&[&["--all"], &flags[..]].concat()).succeeds();

    let [streamed, replayed] = &outbox.records()[..] else { panic!("not two records") };
    assert_eq!(replayed.key.as_deref(), Some(&b"\xff"[..]));
    assert_eq!((replayed.header("padded"), replayed.header("pair")), (Some("a   "), Some("(,)")));
    let own = |record: &Record| {
        let headers = record.headers.iter().filter(|(name, _)| !name.starts_with("walpost-"));
        headers.cloned().collect::<Vec<_>>()
    };
    assert_eq!(own(replayed), own(streamed));
}

#[test]
fn a_transaction_whose_first_statement_fails_does_not_run_the_rest() {
    let outbox = Outbox::new();
    outbox.sql(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused'; END $$;
         CREATE TRIGGER refuse BEFORE DELETE ON walpost.pipelines FOR EACH ROW EXECUTE FUNCTION refuse()",
    );
    outbox.teardown(&[]).exits(5, &["refused"]);
    // A rollback would not bring a dropped slot back.
    let left =
        "SELECT (SELECT count(*) FROM pg_publication) || ' ' || count(*) FROM pg_replication_slots";
    assert_eq!(outbox.db.value(left), "1 1");
}

#[test]
fn sql_and_rust_agree_on_which_queue_is_a_whole_topic() {
    let outbox = Outbox::new();
    let absent = format!("{}-absent", outbox.topic);
    outbox.sql(&format!("INSERT INTO outbox (topic, key) VALUES ('{absent}', 'k'), ('a b', 'k')"));
    outbox.catch_up(&[PARK, &["--topic-wait", "1s"]].concat()).succeeds();

    let whole_topics = |queues: &Value| {
        let queues = queues.as_array().unwrap().iter();
        BTreeMap::from_iter(queues.map(|queue| {
            (queue["topic"].as_str().unwrap().to_owned(), queue["whole_topic"].as_bool().unwrap())
        }))
    };
    let expected = BTreeMap::from([(absent, true), ("a b".into(), false)]);
    assert_eq!(whole_topics(&outbox.parked(&["list", "--json"]).json()), expected);
    let status = outbox.status(&["--json"]).finish();
    assert_eq!(whole_topics(&status.json()["parked"]["queues"]), expected);
}

#[test]
fn the_stream_and_recover_store_a_parked_event_alike() {
    let [by_stream, by_recover] = [false, true].map(|has_gap| {
        let outbox = Outbox::new();
        outbox.catch_up(&[]).succeeds();
        if has_gap {
            outbox.drop_slot();
        }
        // The first is poison, and the second waits behind it.
        outbox.sql(
            r#"INSERT INTO outbox (event_id, topic, key, headers, payload) VALUES
               (md5('1')::uuid, $topic, 'k', '[1]', '"é"'), (md5('2')::uuid, $topic, 'k', '{"a": "b"}', NULL)"#,
        );
        if has_gap { outbox.recover(PARK) } else { outbox.catch_up(PARK) }.succeeds();
        // The two outboxes have different topics, and the last header says which way the event came.
        let rows = format!(
            "SELECT (to_jsonb(p) - '{{pipeline, position, parked_at, topic, unit, headers}}'::text[] || jsonb_build_object(
                        'has_topic', topic = '{topic}',
                        'has_unit', unit = sha256('k' || int8send(length(topic)) || topic || key),
                        'headers', split_part(encode(headers, 'hex'), '{last_header}', 1)))::text
             FROM walpost.parked p ORDER BY position",
            topic = outbox.topic,
            last_header = hex::encode(if has_gap { "\x0ewalpost-replay" } else { "\x10walpost-position" }),
        );
        outbox.db.column(&rows)
    });
    assert_eq!(by_stream.len(), 2);
    assert_eq!(by_recover, by_stream);
}
