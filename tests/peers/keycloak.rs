//! OIDC client credentials with real Keycloak, and a real Kafka that checks each token's signature.

use std::thread::sleep;
use std::time::{Duration, Instant};

use harness::*;
use nix::sys::signal::{Signal, kill};

/// As in keycloak.realm.json.
const LIFETIME: Duration = Duration::from_secs(6);

/// Gives the process, and the URL of its realm.
fn start_keycloak(files: &SecretFiles) -> (BackgroundProcess, String) {
    let (port, home) = (free_port(), installed("WALPOST_TEST_KEYCLOAK").display().to_string());
    // Keycloak's own script would stay between this test and the server, which must get its signals.
    let keycloak = BackgroundProcess::spawn(
        files.path("log").as_ref(),
        &[
            "env",
            // Keycloak would otherwise look for SSSD on the machine's own bus.
            &format!("DBUS_SYSTEM_BUS_ADDRESS=unix:path={}", files.path("no-bus")),
            "java",
            "-Xmx512m",
            "-XX:TieredStopAtLevel=1",
            "-Djava.util.concurrent.ForkJoinPool.common.threadFactory=io.quarkus.bootstrap.forkjoin.QuarkusForkJoinWorkerThreadFactory",
            "-Djava.util.logging.manager=org.jboss.logmanager.LogManager",
            &format!("-Dkc.home.dir={home}"),
            "-jar",
            &format!("{home}/lib/quarkus-run.jar"),
            "start",
            "--optimized",
            "--import-realm",
            "--cache=local",
            "--hostname-strict=false",
            "--http-enabled=true",
            "--http-host=127.0.0.1",
            &format!("--http-port={port}"),
        ]
        .map(String::from),
    );
    for line in ["Initializing database schema", "Realm 'shop' imported", "Listening on"] {
        wait_until(&format!("Keycloak logs {line:?}"), || {
            let log = files.lines("log").join("\n");
            assert!(!log.contains("ERROR"), "{log}");
            log.contains(line)
        });
    }
    (keycloak, format!("http://127.0.0.1:{port}/realms/shop"))
}

#[test]
fn events_flow_in_both_modes_across_ten_lifetimes_of_keycloaks_tokens_and_an_outage() {
    let files = SecretFiles::new();
    let (keycloak, realm) = start_keycloak(&files);
    let handler =
        "org.apache.kafka.common.security.oauthbearer.OAuthBearerValidatorCallbackHandler";
    let kafka = Kafka::start_with_logins(
        1,
        &format!(
            "listener.name.reauth.oauthbearer.sasl.server.callback.handler.class={handler}
             sasl.oauthbearer.jwks.endpoint.url={realm}/protocol/openid-connect/certs
             sasl.oauthbearer.expected.audience=kafka
             sasl.oauthbearer.expected.issuer={realm}
             sasl.oauthbearer.sub.claim.name=azp"
        ),
    );
    let brokers = format!("SASL_PLAINTEXT://{}", kafka.reauthenticating_brokers());
    let run = |outbox: &Outbox| {
        Walpost::new(&["run", "--database-url", &outbox.db.url, "--brokers", &brokers])
    };
    let with_secret = |outbox: &Outbox, secret: &str| {
        let properties = format!(
            "sasl.oauthbearer.method=oidc\nsasl.oauthbearer.client.id=super-1\nsasl.oauthbearer.client.secret={secret}\n\
             sasl.oauthbearer.token.endpoint.url={realm}/protocol/openid-connect/token"
        );
        run(outbox).args(&["-X", &properties, "--log-level", "debug"])
    };
    let outboxes = MODES.map(|mode| (Outbox::plain_on(Postgres::start(""), &kafka), mode));
    let first = &outboxes[0].0;
    let refused = with_secret(first, "hunter2-wrong").finish();
    refused.exits(4, &["the OIDC issuer refuses client \"super-1\"", "Invalid client"]);
    assert!(!refused.stderr.contains("hunter2"));
    let unsigned = files.write("token", unsigned_token("super-1", 600));
    run(first).args(&["--kafka-token-file", &unsigned]).finish().exits(4, &["invalid_token"]);

    let mut pipelines = outboxes.each_ref().map(|(outbox, mode)| {
        let writers = outbox.writers();
        (writers, with_secret(outbox, "hunter2").args(mode).spawn(), outbox, mode)
    });
    let began = Instant::now();
    for lifetime in 1..=10 {
        sleep((LIFETIME * lifetime).saturating_sub(began.elapsed()));
        outboxes.iter().for_each(|(outbox, _)| outbox.db.wait_for_slot());
    }
    kill(keycloak.pid, Signal::SIGSTOP).unwrap();
    for (_, walpost, ..) in &mut pipelines {
        walpost.wait_for_log("the OIDC issuer does not answer; events wait in the slot");
    }
    kill(keycloak.pid, Signal::SIGCONT).unwrap();
    for (writers, walpost, outbox, mode) in pipelines {
        let count = writers.finish();
        outbox.db.wait_for_slot();
        outbox.assert_delivered(mode, count);
        let log = walpost.terminate().succeeds().stderr.clone();
        let tokens = log.matches("a new token has come").count();
        // Each of Keycloak's tokens begins with this.
        assert!(tokens > 10 && !log.contains("eyJhbGci") && !log.contains("hunter2"), "{log}");
        println!("{}: {count} events, {tokens} tokens", mode[1]);
    }
}
