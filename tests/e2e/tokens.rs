//! OAUTHBEARER tokens from a command, a file and an OIDC issuer, on a broker that asks for a new login every 5 s.
//! The issuer is a mock, so that it can fail. `./dev peers` has a real one.

use std::thread::sleep;
use std::time::{Duration, Instant};

use harness::*;
use serde_json::json;

const DEBUG_LOGS: [&str; 4] = ["--log-level", "debug", "-X", "debug=all"];

fn walpost(outbox: &Outbox, command: &[&str]) -> Walpost {
    walpost_at(outbox, &outbox.kafka.reauthenticating_brokers(), command)
}

fn walpost_at(outbox: &Outbox, broker: &str, command: &[&str]) -> Walpost {
    let brokers = format!("SASL_PLAINTEXT://{broker}");
    Walpost::new(command).args(&["--database-url", &outbox.db.url, "--brokers", &brokers])
}

#[track_caller]
fn assert_no_secret(exit: &Exit) {
    let output = format!("{exit:?}");
    assert!(!output.contains(UNSIGNED) && !output.contains("hunter2"), "{output}");
}

#[track_caller]
fn wait_for_cause(outbox: &Outbox, cause: &str) {
    wait_until(&format!("status says {cause:?}"), || {
        let status = outbox.status(&["--no-age", "--json"]).finish();
        assert_no_secret(&status);
        sleep(Duration::from_millis(200));
        let health = &status.report()["health"];
        health["waiting_for"] == "kafka" && health["cause"].as_str().unwrap().contains(cause)
    });
}

#[test]
fn events_flow_in_both_modes_across_ten_lifetimes_of_a_commands_tokens() {
    const LIFETIME: u64 = 4;
    let pipelines = MODES.map(|mode| {
        let (outbox, files) = (Outbox::plain(), SecretFiles::new());
        files.write("user", "admin");
        let flags =
            ["--kafka-token-command", &files.token_command(LIFETIME), "--log-level", "debug"];
        let walpost = walpost(&outbox, &["run"]).args(mode).args(&flags).spawn();
        let writers = outbox.writers();
        (writers, walpost, outbox, files, mode)
    });
    let began = Instant::now();
    for lifetime in 1..=10 {
        sleep(Duration::from_secs(lifetime * LIFETIME).saturating_sub(began.elapsed()));
        for (_, _, outbox, files, _) in &pipelines {
            // The broker refuses to change the user of a connection, as MSK does when a session's name changes.
            if lifetime == 5 {
                files.write("user", SUPER_USERS[0]);
            }
            outbox.db.wait_for_slot();
        }
    }
    for (writers, walpost, outbox, files, mode) in pipelines {
        let count = writers.finish();
        outbox.db.wait_for_slot();
        outbox.assert_delivered(mode, count);
        assert!(files.lines("tokens").len() > 10);
        let exit = walpost.terminate();
        assert_no_secret(exit.exits(0, &["a new token has come", "Cannot change principals"]));
        let is_alarm = |line: &str| !line.contains("librdkafka") && line.contains("Cannot change");
        assert!(!exit.stderr.lines().any(is_alarm), "{}", exit.stderr);
    }
}

#[test]
fn every_command_and_client_logs_in_with_the_token_and_shows_none() {
    let (outbox, files) = (Outbox::bare(), SecretFiles::new());
    files.write("user", "admin");
    let token_command = format!("TOKEN=hunter2; {}", files.token_command(600));
    let finish = |command: &[&str]| {
        let flags = ["--kafka-token-command", &token_command];
        let exit = walpost(&outbox, command).args(&flags).args(&DEBUG_LOGS).finish();
        assert_no_secret(&exit);
        exit
    };
    let catch_up = ["run", "--until-caught-up", "--delivery", "exactly-once"];
    finish(&catch_up).exits(4, &["--kafka-token-command \"$KAFKA_TOKEN_COMMAND\""]);
    finish(&["init", "--no-partitions"]).succeeds();
    assert_eq!(files.lines("tokens").len(), 0, "a command that needs no Kafka fetches no token");
    outbox.insert(1..=10, 2);
    finish(&catch_up).succeeds();
    assert_eq!(files.lines("tokens").len(), 1, "all the clients of a process share one token");
    outbox.insert(11..=20, 2);
    outbox.drop_slot();
    for command in [&["recover"][..], &["doctor"], &["verify"], &["replay", "--all"]] {
        finish(command).succeeds();
    }
    assert_eq!(outbox.records().len(), 40);

    files.remove("user");
    let failure = "--kafka-token-command has failed (exit status: 9)";
    assert!(finish(&["doctor"]).exits(1, &[]).stdout.contains(failure));
    finish(&["verify"]).exits(5, &[failure]);
}

#[test]
fn a_command_that_is_down_is_waited_for_and_shown() {
    let (outbox, files) = (Outbox::plain(), SecretFiles::new());
    outbox.insert(1..=10, 2);
    let running =
        walpost(&outbox, &["run", "--kafka-token-command", &files.token_command(600)]).spawn();
    wait_for_cause(&outbox, "--kafka-token-command has failed");
    files.write("user", "admin");
    outbox.db.wait_for_slot();
    outbox.assert_delivered(AT_LEAST_ONCE, 10);
    assert_no_secret(running.terminate().succeeds());
    for mode in MODES {
        let unknown = walpost(&outbox, &["run", "--kafka-token-command", "no-such-program"]);
        unknown.args(mode).finish().exits(4, &["is not found"]);
    }
}

#[test]
fn a_token_file_is_read_again_when_it_changes() {
    let (outbox, files) = (Outbox::plain(), SecretFiles::new());
    let run =
        || walpost(&outbox, &["run", "--kafka-token-file", &files.path("token")]).args(&DEBUG_LOGS);
    run().finish().exits(2, &["cannot read"]);
    outbox.insert(1..=10, 2);
    files.write("token", "hunter2");
    assert_no_secret(run().finish().exits(4, &["cannot log in to Kafka", "invalid_token"]));

    files.write("token", unsigned_token("admin", 5) + "\r\n");
    let mut running = run().spawn();
    running.wait_for_log("a new token has come");
    files.remove("token");
    running.wait_for_log("going on with the last token");
    files.write("token", unsigned_token("admin", -5));
    wait_for_cause(&outbox, "the token from --kafka-token-file has expired");
    outbox.insert(11..=20, 2);
    files.write("token", unsigned_token("admin", 600));
    outbox.db.wait_for_slot();
    outbox.assert_delivered(AT_LEAST_ONCE, 20);
    assert_no_secret(running.terminate().succeeds());
}

/// `relay:hunter2` and `relay:hunter2-new`, as HTTP's basic scheme writes them.
const BASIC: [&str; 2] = ["Basic cmVsYXk6aHVudGVyMg==\r", "Basic cmVsYXk6aHVudGVyMi1uZXc=\r"];

fn issue_to(basic: &'static str) -> impl Fn(&str) -> (u16, String) {
    move |request| match request.contains(basic) {
        true => (
            200,
            json!({"access_token": unsigned_token("admin", 4), "expires_in": "4"}).to_string(),
        ),
        false => (
            401,
            json!({"error": "invalid_client", "error_description": "Not with hunter2"}).to_string(),
        ),
    }
}

#[test]
fn oidc_is_waited_for_in_an_outage_follows_a_new_secret_and_stops_at_a_first_refusal() {
    let (outbox, files, authority) = (Outbox::plain(), SecretFiles::new(), Authority::new());
    let issuer = MockHttpServer::start(Some(&authority), issue_to(BASIC[1]));
    let write_secret = |secret| {
        let properties = format!(
            "sasl.oauthbearer.method=OIDC\nsasl.oauthbearer.token.endpoint.url={}/token?key=hunter2\n\
             sasl.oauthbearer.client.id=relay\nsasl.oauthbearer.client.secret={secret}\n\
             sasl.oauthbearer.scope=kafka write\nsasl.oauthbearer.extensions=logicalCluster=lkc-1, identityPoolId=pool-2\\,pool-3",
            issuer.url
        );
        files.write("kafka", properties)
    };
    let broker = outbox.kafka.reauthenticating_brokers();
    let proxy = Proxy::recording(&broker);
    let run = || {
        let flags = ["run", "--kafka-config", &files.path("kafka")];
        walpost_at(&outbox, &format!("127.0.0.1:{}", proxy.port), &flags).args(&DEBUG_LOGS)
    };
    let trust = ["-X", &format!("https.ca.location={}", authority.path("root.crt"))];
    write_secret("hunter2");
    run().finish().exits(4, &["a certificate that walpost does not trust", "https.ca.location"]);
    let refused = run().args(&trust).finish();
    assert_no_secret(refused.exits(4, &["401 Unauthorized, invalid_client: Not with …"]));

    issuer.answer_with(|_| (503, String::new()));
    outbox.insert(1..=10, 2);
    let running = run().args(&trust).spawn();
    wait_for_cause(&outbox, "the OIDC issuer gives no token (503");
    issuer.answer_with(issue_to(BASIC[0]));
    outbox.db.wait_for_slot();
    assert!(
        issuer.requests()[0].ends_with("\r\n\r\ngrant_type=client_credentials&scope=kafka+write")
    );
    assert!(
        proxy.recorded().contains("\x01logicalCluster=lkc-1\x01identityPoolId=pool-2,pool-3\x01")
    );

    issuer.answer_with(issue_to(BASIC[1]));
    wait_for_cause(&outbox, "the OIDC issuer refuses client \"relay\"");
    outbox.insert(11..=20, 2);
    write_secret("hunter2-new");
    outbox.db.wait_for_slot();
    outbox.assert_delivered(AT_LEAST_ONCE, 20);
    let exit = running.terminate();
    assert_no_secret(exit.succeeds());
    assert!(!exit.stderr.contains("cmVsYXk6"));
}

#[test]
fn settings_that_cannot_go_with_a_token_are_named() {
    let oidc =
        "sasl.oauthbearer.method=oidc\nsasl.oauthbearer.token.endpoint.url=http://127.0.0.1:1";
    let command = ["--kafka-token-command", "echo hunter2"];
    for (flags, property, cause) in [
        (&command[..], "sasl.mechanism=PLAIN", "cannot be used with sasl.mechanism=PLAIN"),
        (&command, "security.protocol=ssl", "cannot be used with security.protocol=ssl"),
        (&command, "sasl.oauthbearer.extensions=a-b=hunter2", "extensions cannot be read"),
        (&["--kafka-auth", "aws-iam", command[0], command[1]], "", "cannot be used with"),
        (&[], oidc, "needs sasl.oauthbearer.client.id"),
        (&[], "sasl.oauthbearer.assertion.file=x", "cannot get a token as"),
        (&[], "security.protocol=sasl_ssl\nsasl.mechanism=AWS_MSK_IAM", "--kafka-auth aws-iam"),
    ] {
        let run = Walpost::new(&[
            "run",
            "--database-url",
            "port=1 host=127.0.0.1",
            "--brokers",
            "127.0.0.1:1",
        ]);
        assert_no_secret(run.args(flags).args(&["-X", property]).finish().exits(2, &[cause]));
    }
}
