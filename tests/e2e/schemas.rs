//! Events that are encoded against a registry's schemas, while the registry fails or changes. The registry is a mock
//! here, and `./dev peers` has a real one.

use harness::*;
use serde_json::json;

/// An outbox whose topic has one partition, and a registry.
struct Encoded {
    outbox: Outbox<'static>,
    registry: MockRegistry,
}

impl Encoded {
    fn new() -> Self {
        Self::with(MockRegistry::start())
    }

    fn with(registry: MockRegistry) -> Self {
        let mut outbox = Outbox::plain();
        outbox.topic = outbox.kafka.create_topic(1, &[]);
        Self { outbox, registry }
    }

    fn flags<'a>(&'a self, others: &[&'a str]) -> Vec<&'a str> {
        [&["--schema-registry", self.registry.url(), "--payload-format", "avro"], others].concat()
    }

    fn register(&self, fields: &[&str]) -> u32 {
        self.registry.register(
            &format!("{}-value", self.outbox.topic),
            "AVRO",
            &avro_record(fields),
        )
    }

    fn insert(&self, key: &str, payload: &str) {
        self.outbox.sql(&format!(
            "INSERT INTO outbox (topic, key, payload) VALUES ($topic, '{key}', '{payload}')"
        ));
    }

    fn wait_for_values(&self, count: usize) -> Vec<Vec<u8>> {
        self.outbox
            .reader()
            .wait_for(count)
            .iter()
            .map(|record| record.value.clone().unwrap())
            .collect()
    }
}

#[test]
fn a_missing_subject_and_an_outage_are_waited_for_and_shown_and_cached_schemas_go_on() {
    let pipeline @ Encoded { outbox, registry } = &Encoded::new();
    // Even this policy must give no event up for the registry's sake.
    let mut walpost = outbox.listening(&pipeline.flags(SKIP));
    pipeline.insert("a", r#"{"n": 1}"#);
    walpost.process.wait_for_log(&format!(
        "does not have subject \"{}-value\"; all events wait",
        outbox.topic
    ));
    walpost.wait_for("waiting registry", |value| value == 1.0);
    wait_until("status shows the wait", || {
        outbox.command("status", &["--json"]).finish().report()["health"]["waiting_for"]
            == "registry"
    });
    let first = pipeline.register(&["n"]);
    walpost.wait_for_state(200, "streaming");

    registry.set_down(true);
    pipeline.insert("a", r#"{"n": 2}"#);
    assert_eq!(pipeline.wait_for_values(2), [avro_longs(first, &[1]), avro_longs(first, &[2])]);
    pipeline.insert("a", r#"{"n": 3, "m": 4}"#);
    walpost.process.wait_for_log("answers with 503 Service Unavailable; all events wait");
    walpost.wait_for("waiting registry", |value| value == 1.0);
    let second = pipeline.register(&["n", "m?"]);
    registry.set_down(false);
    assert_eq!(pipeline.wait_for_values(3)[2], avro_longs(second, &[3, 4]));
    walpost.wait_for_state(200, "streaming");
}

#[test]
fn a_new_version_is_found_at_the_first_event_that_needs_it_and_a_pinned_one_stays() {
    let pipeline @ Encoded { outbox, registry } = &Encoded::new();
    let first = pipeline.register(&["n"]);
    let walpost = outbox.stream(&pipeline.flags(&[]));
    (1..=3).for_each(|n| pipeline.insert("a", &format!(r#"{{"n": {n}}}"#)));
    pipeline.wait_for_values(3);
    assert_eq!(registry.requests().len(), 1);
    let second = pipeline.register(&["n", "m?"]);
    pipeline.insert("a", r#"{"n": 4, "m": 5}"#);
    assert_eq!(pipeline.wait_for_values(4)[3], avro_longs(second, &[4, 5]));
    walpost.terminate().succeeds();

    pipeline.insert("a", r#"{"n": 6}"#);
    pipeline.insert("a", r#"{"n": 7, "m": "private"}"#);
    let halted = outbox.catch_up(&pipeline.flags(&["--subject-version", "1"]));
    halted.exits(3, &["its value does not fit version 1 of subject", "$.m is not in the schema"]);
    assert!(!halted.stderr.contains("private"));
    assert_eq!(pipeline.wait_for_values(5)[4], avro_longs(first, &[6]));
}

#[test]
fn a_parked_event_keeps_its_json_and_its_subject_and_is_encoded_afresh() {
    for mode in MODES {
        let pipeline @ Encoded { outbox, registry } = &Encoded::new();
        let subject = format!("{}-made", outbox.topic);
        let first = registry.register(&subject, "AVRO", &avro_record(&["n"]));
        outbox.sql("ALTER TABLE outbox ADD kind text DEFAULT 'made'");
        let flags =
            pipeline.flags(&[mode, PARK, &["--subject-template", "{@topic}-{kind}"]].concat());
        let walpost = outbox.stream(&flags);
        for (key, payload) in
            [("a", r#"{"n": 1, "m": 2}"#), ("a", r#"{"n": 3}"#), ("b", r#"{"n": 4}"#)]
        {
            pipeline.insert(key, payload);
        }
        assert_eq!(pipeline.wait_for_values(1), [avro_longs(first, &[4])]);
        outbox.db.wait_until("count(*) = 2 FROM walpost.parked");
        let stored = "SELECT convert_from(payload, 'UTF8') FROM walpost.parked ORDER BY position";
        assert_eq!(outbox.db.column(stored), [r#"{"n": 1, "m": 2}"#, r#"{"n": 3}"#]);
        walpost.terminate().succeeds();

        let mut walpost = outbox.stream(&flags);
        for (is_down, cause) in [(true, "answers with 503"), (false, "$.m is not in the schema")] {
            registry.set_down(is_down);
            outbox.parked(&["retry", "--all"]).succeeds();
            outbox.db.wait_until(&format!("EXISTS (SELECT FROM walpost.parked WHERE is_stuck AND strpos(cause, '{cause}') > 0)"));
        }
        let second = registry.register(&subject, "AVRO", &avro_record(&["n", "m?"]));
        outbox.parked(&["retry", "--all"]).succeeds();
        assert_eq!(
            pipeline.wait_for_values(3)[1..],
            [avro_longs(second, &[1, 2]), avro_longs(second, &[3, 0])]
        );
        walpost.wait_for_log("values are now encoded against version 2");
    }
}

#[test]
fn under_park_a_topic_with_no_subject_is_parked_and_follows_once_it_has_one() {
    for mode in MODES {
        let pipeline @ Encoded { outbox, registry } = &Encoded::new();
        let (id, other) = (pipeline.register(&["n"]), outbox.kafka.create_topic(1, &[]));
        let _walpost =
            outbox.stream(&pipeline.flags(&[mode, PARK, &["--topic-wait", "1s"]].concat()));
        outbox.sql(&format!(
            r#"INSERT INTO outbox (topic, key, payload)
               VALUES ($topic, 'a', '{{"n": 1}}'), ('{other}', 'a', '{{"n": 2}}'), ('{other}', 'b', '{{"n": 3}}'), ($topic, 'a', '{{"n": 4}}')"#
        ));
        assert_eq!(pipeline.wait_for_values(2), [avro_longs(id, &[1]), avro_longs(id, &[4])]);
        outbox.db.wait_until("count(*) = 2 AND count(DISTINCT unit) = 1 FROM walpost.parked");
        let id = registry.register(&format!("{other}-value"), "AVRO", &avro_record(&["n"]));
        let records = outbox.kafka.reader(&other).wait_for(2).to_vec();
        assert_eq!(
            Vec::from_iter(records.into_iter().flat_map(|it| it.value)),
            [avro_longs(id, &[2]), avro_longs(id, &[3])]
        );
    }
}

#[test]
fn exactly_once_keeps_no_transaction_open_while_it_waits_for_a_subject() {
    let pipeline @ Encoded { outbox, registry } = &Encoded::new();
    let (id, other) = (pipeline.register(&["n"]), outbox.kafka.create_topic(1, &[]));
    pipeline.insert("a", r#"{"n": 1}"#);
    outbox.sql(&format!(
        r#"INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'a', '{{"n": 2}}'), ('{other}', 'a', '{{"n": 3}}')"#
    ));
    let mut walpost = outbox.stream(&pipeline.flags(EXACTLY_ONCE));
    walpost.wait_for_log("does not have subject");
    // An open transaction would hide this record from the reader.
    pipeline.wait_for_values(1);
    let asked = registry.requests().len();
    wait_until("walpost has asked again", || registry.requests().len() > asked + 1);
    let end = outbox.kafka.end_offset(&outbox.topic);
    outbox.kafka.produce(&outbox.topic, &[("other", "producer")]);
    assert_eq!(pipeline.wait_for_values(2), [avro_longs(id, &[1]), b"producer".into()]);
    wait_until("walpost has asked again", || registry.requests().len() > asked + 3);
    assert_eq!(
        outbox.kafka.end_offset(&outbox.topic),
        end + 1,
        "no further transaction was begun and aborted"
    );

    registry.register(&format!("{other}-value"), "AVRO", &avro_record(&["n"]));
    assert_eq!(pipeline.wait_for_values(3)[2], avro_longs(id, &[2]));
    outbox.kafka.reader(&other).wait_for(1);
}

#[test]
fn a_dead_letter_has_the_json_and_a_tombstone_needs_no_schema() {
    let pipeline @ Encoded { outbox, .. } = &Encoded::new();
    let letters = outbox.kafka.create_topic(1, &[]);
    outbox.sql("INSERT INTO outbox (topic, key, payload) VALUES ($topic, 'a', NULL)");
    outbox.catch_up(&pipeline.flags(&[])).succeeds();
    assert_eq!(outbox.records()[0].value, None);

    pipeline.register(&["n"]);
    pipeline.registry.register("keys", "AVRO", r#""string""#);
    pipeline.insert("a", r#"{"n": 1.5}"#);
    let own = [
        "--key-format",
        "avro",
        "--key-subject-template",
        "keys",
        "--on-poison",
        "dead-letter",
        "--dead-letter-topic",
        &letters,
    ];
    outbox
        .catch_up(&pipeline.flags(&own))
        .exits(0, &["keys are encoded against the latest version"]);
    let letter = &outbox.kafka.reader(&letters).all()[0];
    assert_eq!((letter.key.as_deref(), &*letter.text()), (Some(&br#""a""#[..]), r#"{"n": 1.5}"#));
    assert!(letter.header("walpost-cause").unwrap().ends_with("$.n is not a whole number"));
}

#[test]
fn commands_that_read_the_table_encode_and_verify_goes_by_each_records_own_schema() {
    let pipeline @ Encoded { outbox, registry } = &Encoded::new();
    pipeline.insert("0", r#"{"n": 0}"#);
    outbox.catch_up(&[]).succeeds();
    let first = pipeline.register(&["n"]);
    let key = registry.register(&format!("{}-key", outbox.topic), "AVRO", &avro_record(&["id"]));
    let flags = pipeline.flags(&[
        "--key-format",
        "avro",
        "--key-subject-version",
        "1",
        "--key-template",
        r#"{{"id": {key}}}"#,
    ]);
    pipeline.insert("1", r#"{"n": 1}"#);
    outbox.catch_up(&flags).succeeds();
    let second = pipeline.register(&["n", "m?"]);
    let counts = |flags: &[&str]| {
        outbox.verify(&[&["--json", "--where", "key <> '0'"], flags].concat()).report()["counts"]
            .clone()
    };
    assert_eq!(counts(&[])["delivered"], 1);

    outbox.drop_slot();
    pipeline.insert("2", r#"{"n": 2, "m": 3}"#);
    registry.set_down(true);
    outbox.recover(&[]).exits(5, &["the schema registry answers with 503"]);
    registry.set_down(false);
    outbox.recover(&[]).succeeds();
    outbox.replay(&["--where", "key = '1'"]).succeeds();
    let records: Vec<_> =
        outbox.records().into_iter().map(|it| (it.key.unwrap(), it.value.unwrap())).collect();
    let record = |id, value| (avro_longs(key, &[id]), value);
    let expected = [
        record(1, avro_longs(first, &[1])),
        record(2, avro_longs(second, &[2, 3])),
        record(1, avro_longs(second, &[1, 0])),
    ];
    assert_eq!(records[1..], expected);
    assert_eq!(counts(&[])["delivered"], 2);

    outbox.sql(r#"UPDATE outbox SET payload = '{"n": 2, "m": 4}' WHERE key = '2'"#);
    assert_eq!((&counts(&[])["delivered"], &counts(&[])["changed"]), (&json!(1), &json!(1)));
    outbox
        .replay(&["--where", "key = '1'", "--subject-template", "none"])
        .exits(4, &["does not have subject \"none\"", "register the schema"]);
}

#[test]
fn a_parked_event_holds_back_the_other_spellings_of_its_encoded_key() {
    let pipeline @ Encoded { outbox, registry } = &Encoded::new();
    let key =
        registry.register(&format!("{}-key", outbox.topic), "AVRO", &avro_record(&["a", "b"]));
    let value = pipeline.register(&["n"]);
    pipeline.insert(r#"{"a": 1, "b": 2}"#, r#"{"n": 1.5}"#);
    pipeline.insert(r#"{"b":"2","a":1.0}"#, r#"{"n": 2}"#);
    pipeline.insert(r#"{"a": 2, "b": 1}"#, r#"{"n": 3}"#);
    let _walpost = outbox.stream(&pipeline.flags(&[PARK, &["--key-format", "avro"]].concat()));
    let first = outbox.reader().wait_for(1)[0].clone();
    assert_eq!(
        (first.key, first.value),
        (Some(avro_longs(key, &[2, 1])), Some(avro_longs(value, &[3])))
    );
    outbox.db.wait_until("count(*) = 2 AND count(DISTINCT unit) = 1 FROM walpost.parked");
}

#[test]
fn doctor_tries_rows_against_the_schema_before_anything_is_sent() {
    let pipeline @ Encoded { outbox, .. } = &Encoded::new();
    pipeline.insert("a", r#"{"n": 1}"#);
    pipeline.insert("a", r#"{"n": [1]}"#);
    let doctor = |flags: &[&str]| outbox.command("doctor", &pipeline.flags(flags)).finish();
    let check = || {
        doctor(&["--json"])
            .report()
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["check"] == "schemas")
            .cloned()
            .unwrap()
    };
    assert_eq!(check()["level"], "problem");
    pipeline.registry.register(&format!("{}-value", outbox.topic), "JSON", "{}");
    assert!(
        check()["message"]
            .as_str()
            .unwrap()
            .ends_with("it is JSON Schema, and the flags ask for Avro")
    );
    let id = pipeline.register(&["n"]);
    assert_eq!(check()["level"], "ok");

    let samples =
        doctor(&["--sample", "2", "--json"]).exits(1, &["1 row would be poison"]).report();
    assert_eq!((&samples[0]["value_schema_id"], &samples[0]["poison"]), (&json!(id), &json!(null)));
    assert!(
        samples[1]["poison"]
            .as_str()
            .unwrap()
            .ends_with("$.n is an array, where the schema takes a number")
    );
    assert!(outbox.records().is_empty());
}

#[test]
fn each_kind_of_login_is_rotated_while_events_flow_and_is_never_shown() {
    let (files, authority, stranger) = (SecretFiles::new(), Authority::new(), Authority::new());
    let pipeline @ Encoded { outbox, registry } =
        &Encoded::with(MockRegistry::with_tls(&authority));
    let client_of = |authority: &Authority| {
        authority.issue("client", "walpost", "", "ec", "sha256");
        files.write(
            "client.pem",
            [authority.read("client.crt"), authority.read("client.key")].concat(),
        )
    };
    let (root, client, secret) =
        (authority.path("root.crt"), client_of(&stranger), files.path("secret"));
    let tls = [
        "--schema-registry-ca",
        &root,
        "--schema-registry-certificate",
        &client,
        "--subject-template",
        "{key}",
    ];
    let (command, mut sent) = (format!("cat {secret}"), 0);
    let basic = [("a:hunter2", "Basic YTpodW50ZXIy"), ("b:hunter2", "Basic YjpodW50ZXIy")];
    let bearer = [("hunter2a", "Bearer hunter2a"), ("hunter2b", "Bearer hunter2b")];
    for (flag, value, secrets) in [
        ("--schema-registry-login-file", &secret, basic),
        ("--schema-registry-login-command", &command, basic),
        ("--schema-registry-token-file", &secret, bearer),
        ("--schema-registry-token-command", &command, bearer),
    ] {
        files.write("secret", "old:hunter2\r\n");
        let mut walpost = outbox
            .stream(&pipeline.flags(
                &[&tls[..], &[flag, value, "--schema-registry-cluster", "lsrc-1"]].concat(),
            ));
        for (secret, authorization) in secrets {
            // A new subject makes walpost ask.
            sent += 1;
            registry.require_authorization(authorization);
            registry.register(&format!("s{sent}"), "AVRO", &avro_record(&["n"]));
            pipeline.insert(&format!("s{sent}"), r#"{"n": 1}"#);
            if sent == 1 {
                walpost.wait_for_log("; all events wait");
                assert!(registry.requests().is_empty());
                client_of(&authority);
            }
            walpost.wait_for_log(&format!(
                "refuses the login; all events wait; the first is event {}",
                outbox.db.value("SELECT event_id FROM outbox ORDER BY id DESC LIMIT 1")
            ));
            files.write("secret", format!("{secret}\r\n"));
            pipeline.wait_for_values(sent);
        }
        let log = walpost.terminate().succeeds().stderr.clone();
        assert!(!log.contains("hunter2") && !log.contains("odW50ZXIy"), "{log}");
    }
    assert!(
        registry.requests().iter().all(|request| request.contains("target-sr-cluster: lsrc-1"))
    );
    outbox
        .command("doctor", &pipeline.flags(&["--sample", "1"]))
        .finish()
        .exits(1, &["--schema-registry-ca"]);
}

#[test]
fn flags_that_cannot_work_are_refused_before_anything_connects() {
    for (flags, cause) in [
        ("--payload-format avro", "give its URL with --schema-registry"),
        ("--schema-registry http://127.0.0.1:1", "no format needs a schema"),
        (
            "--payload-format avro --schema-registry https://a:hunter2@127.0.0.1",
            "--schema-registry-login-file",
        ),
        ("--payload-format avro --schema-registry 127.0.0.1:1", "begins with http://"),
        ("--subject-version 0", "a number from 1"),
        ("--key-subject-version 1", "give --key-format avro"),
        (
            "--payload-format avro --schema-registry http://127.0.0.1:1 --protobuf-message A",
            "give --payload-format protobuf",
        ),
        ("--topic-regex ( --topic-replacement a", "unclosed group"),
        ("--key-template {a", "is not closed"),
        ("--value-member a=b", "--payload-format expanded-json"),
        ("--cloudevents-source {@table}", "write a URI"),
    ] {
        let run = Walpost::new(&[
            "run",
            "--database-url",
            "postgres://a@127.0.0.1:1/a",
            "--brokers",
            "127.0.0.1:1",
        ]);
        let exit = run.args(&flags.split(' ').collect::<Vec<_>>()).finish();
        assert!(!exit.exits(2, &[cause]).stderr.contains("hunter2"));
    }
}
