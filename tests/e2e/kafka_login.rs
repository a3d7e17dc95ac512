//! TLS, SASL and ACLs on the way to Kafka.

use harness::*;

#[test]
fn sasl_over_tls_works_and_shows_no_password() {
    let outbox = Outbox::new();
    outbox.kafka.allow("relay", "Write", &outbox.topic);
    for (number, mechanism) in (1..).zip(["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"]) {
        outbox.insert(number..=number, 1);
        let refused = outbox.catch_up_over_sasl(mechanism, "wrong-hunter2").finish();
        refused.exits(4, &["cannot log in to Kafka"]);
        let verbose = outbox
            .catch_up_over_sasl(mechanism, PASSWORD)
            .args(&["--log-level", "debug", "-X", "debug=all"])
            .finish();
        verbose.exits(0, &["librdkafka"]);
        assert!(!refused.stderr.contains("hunter2") && !verbose.stderr.contains("hunter2"));
    }

    let file = tempfile::NamedTempFile::new().unwrap();
    let properties = format!(
        "# Saved on Windows\r\nbootstrap.servers={}\r\n\r\nsecurity.protocol = sasl_ssl\r\nsasl.mechanisms=PLAIN\r\n\
         sasl.username=relay\r\nsasl.password={PASSWORD}\r\n",
        outbox.kafka.secure_broker()
    );
    std::fs::write(&file, properties).unwrap();
    outbox.insert(4..=4, 1);
    let from_file = || {
        Walpost::new(&[
            "run",
            "--until-caught-up",
            "--database-url",
            &outbox.db.url,
            "--kafka-config",
            file.path().to_str().unwrap(),
        ])
    };
    from_file().finish().exits(4, &["cannot log in to Kafka", "certificate"]);
    from_file()
        .env(
            "WALPOST_KAFKA_PROPERTY",
            &format!(
                "client.id=x\nssl.ca.pem={}linger.ms=2",
                std::fs::read_to_string(outbox.kafka.root_certificate()).unwrap()
            ),
        )
        .finish()
        .succeeds();
    assert_eq!(outbox.values(), ["1", "2", "3", "4"]);
}

#[test]
fn a_forbidden_topic_is_logged_and_waited_for() {
    let outbox = Outbox::new();
    outbox.insert(1..=500, 5);
    let mut walpost = outbox
        .catch_up_over_sasl("PLAIN", PASSWORD)
        .args(&["-X", "sasl.username=newcomer"])
        .spawn();
    walpost.wait_for_log("every topic is forbidden");
    outbox.kafka.allow("newcomer", "Write", "unrelated");
    walpost.wait_for_log(&format!("topic \"{}\" is forbidden", outbox.topic));
    outbox.kafka.allow("newcomer", "Describe", &outbox.topic);
    walpost.wait_for_log("writing to it is forbidden");
    outbox.kafka.allow("newcomer", "Write", &outbox.topic);
    walpost.wait().succeeds();
    assert_eq!(assert_complete_and_ordered(&outbox.records(), 500), 0);
}

#[test]
fn a_listener_that_wants_tls_and_sasl_is_named_as_the_cause() {
    let outbox = Outbox::new();
    outbox.insert(1..=1, 1);
    let flags =
        ["run", "--database-url", &outbox.db.url, "--brokers", &outbox.kafka.secure_broker()];
    Walpost::new(&flags).spawn().wait_for_log("security.protocol");
}

#[test]
fn an_idle_leader_whose_producers_keep_failing_never_says_that_events_flow() {
    let outbox = Outbox::plain();
    let users = ScramUsers(outbox.kafka);
    users.set_password("without-acls", "hunter2");
    let properties = users.properties("without-acls", "hunter2");
    let flags =
        ["run", "--database-url", &outbox.db.url, "-X", &properties, "--log-level", "debug"];
    let mut walpost = Walpost::new(&flags).spawn();
    walpost.wait_for_log_times("; trying again", 4);
    assert!(!walpost.log().contains("events flow again"));
}
