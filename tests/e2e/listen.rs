//! `run --listen`.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use harness::*;

#[test]
fn the_metrics_count_what_has_happened() {
    for mode in MODES {
        let outbox = Outbox::limited();
        outbox.insert_versions("k", 1..=5, 0);
        outbox.insert_versions("k", 8..=9, 0);
        outbox.insert_versions("stuck", 1..=4, 2);
        let walpost = outbox.listening(&[mode, PARK].concat());
        walpost.wait_for("parked_events", |events| events == 3.0);
        walpost.wait_for("events_published_total", |events| events == 8.0);
        walpost.wait_for("slot_lag_bytes", |lag| lag == 0.0);
        walpost.wait_for("maintenance_runs_total done", |runs| runs == 1.0);
        let size = |record: &Record| {
            let headers = record
                .headers
                .iter()
                .map(|(name, value)| name.len() + value.as_ref().unwrap().len());
            record.key.as_ref().unwrap().len() + record.text().len() + headers.sum::<usize>()
        };
        for (name, value) in [
            ("bytes_published_total", outbox.records().iter().map(size).sum::<usize>() as f64),
            ("delivery_latency_seconds_count", 8.0),
            ("poison_events_total parked", 1.0),
            ("poison_events_total skipped", 0.0),
            ("parked_keys", 1.0),
            ("parked_longest_queue_events", 3.0),
            ("version_gaps_total", 1.0),
            ("leader", 1.0),
            ("buffer_bytes", 0.0),
            ("oldest_undelivered_age_seconds", 0.0),
            ("slot_headroom_bytes", f64::INFINITY),
        ] {
            assert_eq!(walpost.metric(name), Some(value), "{name}");
        }
        let status: serde_json::Value = serde_json::from_str(&walpost.get("/status").1).unwrap();
        assert_eq!(
            [&status["process"]["delivery"], &status["parked"]["queues"][0]["key"]],
            [mode[1], "stuck"]
        );
        assert_eq!(
            (walpost.get("/other").0, http(walpost.port, "POST", "/").unwrap().0),
            (404, 405)
        );
    }
}

#[test]
fn probes_and_slot_metrics_follow_outages_on_a_leader_and_a_standby() {
    let kafka = Kafka::start(1, "");
    let outbox = Outbox::plain_on(Postgres::start(""), &kafka);
    let leader = outbox.listening(&["-X", "socket.timeout.ms=2000"]);
    leader.wait_for_state(200, "streaming");
    outbox.insert(1..=10, 1);
    leader.wait_for("events_published_total", |events| events == 10.0);
    kafka.signal(0, nix::sys::signal::Signal::SIGSTOP);
    outbox.insert(11..=20, 1);
    leader.wait_for("reconnects_total kafka", |count| count > 0.0);
    leader.wait_for("leader", |leads| leads == 1.0);
    leader.wait_for_state(503, "waiting for Kafka");
    let standby = outbox.listening(&[]);
    standby.wait_for_state(503, "standby without Kafka");
    outbox.insert(21..=10_000, 1);
    for walpost in [&leader, &standby] {
        walpost.wait_for("slot_lag_bytes", |lag| lag > 1e6);
        walpost.wait_for("slot_lag_seconds", |lag| lag > 4.0);
        walpost.wait_for("oldest_undelivered_age_seconds", |age| age > 4.0);
        assert_eq!(walpost.get("/healthz").0, 200);
    }
    assert_eq!([&leader, &standby].map(|walpost| walpost.metric("leader")), [Some(1.0), Some(0.0)]);
    kafka.signal(0, nix::sys::signal::Signal::SIGCONT);
    leader.wait_for("events_published_total", |events| events == 10_000.0);
    leader.wait_for("events_resent_total", |events| events >= 10.0);
    leader.wait_for_state(200, "streaming");
    standby.wait_for_state(200, "standby");
    // The standby now has a client that has worked, and keeps it.
    kafka.signal(0, nix::sys::signal::Signal::SIGSTOP);
    standby.wait_for_state(503, "standby without Kafka");
    kafka.signal(0, nix::sys::signal::Signal::SIGCONT);
    standby.wait_for_state(200, "standby");
    leader.wait_for_state(200, "streaming");

    drop(outbox.db);
    outbox.postgres.stop("smart");
    for walpost in [&leader, &standby] {
        walpost.wait_for_state(503, "connecting");
        walpost.wait_for("postgres_up", |up| up == 0.0);
        assert_eq!(
            (walpost.get("/healthz").0, walpost.metric("slot_lag_bytes"), walpost.get("/").0),
            (200, None, 200)
        );
        assert!(walpost.metric("reconnects_total postgres") > Some(0.0));
    }
}

#[test]
fn slot_metrics_are_updated_while_the_parked_table_is_locked() {
    let outbox = Outbox::limited();
    let (walpost, locker) = (outbox.listening(&[]), outbox.postgres.connect("postgres"));
    walpost.wait_for("parked_keys", |keys| keys == 0.0);
    locker.execute("BEGIN; LOCK walpost.parked");
    outbox.db.wait_until("bool_or(NOT granted) FROM pg_locks");
    outbox.insert(1..=10_000, 1);
    walpost.wait_for("slot_retained_bytes", |bytes| bytes > 1e6);
    assert_eq!(walpost.metric("parked_keys"), Some(0.0));
}

#[test]
fn idle_and_slow_clients_hold_up_neither_the_stream_nor_a_probe() {
    let outbox = Outbox::limited();
    let walpost = outbox.listening(&[]);
    let client = |number: usize| {
        let mut socket = TcpStream::connect(("127.0.0.1", walpost.port)).unwrap();
        socket
            .write_all(
                ["", "GET /metrics HTTP/1.1\r\nHo", "GET / HTTP/1.1\r\n\r\n"][number % 3]
                    .as_bytes(),
            )
            .unwrap();
        socket
    };
    let clients: Vec<_> = (0..300).map(client).collect();
    assert_eq!(walpost.get("/healthz").0, 200);
    outbox.insert(1..=100, 1);
    outbox.db.wait_for_slot();
    outbox
        .run(&["--listen", &format!("127.0.0.1:{}", walpost.port)])
        .finish()
        .exits(2, &["cannot listen"]);
    walpost.process.terminate().succeeds();
    drop(clients);
    outbox.assert_delivered(EXACTLY_ONCE, 100);
}

fn chromium(port: u16, job: &str) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut chromium = Command::new(installed("WALPOST_TEST_CHROMIUM"));
    chromium.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--no-proxy-server",
    ]);
    chromium.args([
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1140,800",
        "--hide-scrollbars",
    ]);
    chromium.arg(format!("--user-data-dir={}", profile.path().display()));
    let output = chromium.args([job, &format!("http://127.0.0.1:{port}/")]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_page_has_charts_and_shows_keys_as_text_and_no_payload_or_secret() {
    let mut outbox = Outbox::on(Postgres::start("max_slot_wal_keep_size = 20GB"), Kafka::shared());
    outbox.db.url = outbox.db.url.replace("postgres@", "postgres:hunter2@");
    let (walpost, load) = (outbox.listening(PARK), VersionedWriters::start(&outbox));
    outbox.sql(
        r#"INSERT INTO outbox (topic, key, payload) VALUES
           ('orders ', 'order-7', '"private"'), ('orders ', 'order-7', '2'), ('<b>bold', E'<img src=x>\033[2J', '3')"#,
    );
    walpost.wait_for("parked_keys", |keys| keys == 2.0);
    let lines = |page: &str| {
        page.split("<path d=\"")
            .skip(1)
            .filter(|path| path.split('"').next().unwrap().contains('L'))
            .count()
    };
    wait_until("each chart has a line", || lines(&walpost.get("/").1) == 3);

    let dom = chromium(walpost.port, "--dump-dom");
    assert!(
        lines(&dom) == 3 && dom.contains(">streaming<") && dom.contains("http-equiv=\"refresh\""),
        "{dom}"
    );
    assert!(
        dom.contains("<td>&lt;img src=x&gt;\\u{1b}[2J</td>")
            && dom.contains("<td>&lt;b&gt;bold</td>"),
        "{dom}"
    );
    assert!(
        ["<img", "<script", "<b>", "http:", "https:", "url("]
            .iter()
            .all(|text| !dom.contains(text)),
        "{dom}"
    );
    let shown = [
        dom,
        walpost.get("/status").1,
        walpost.get("/metrics").1,
        walpost.process.log(),
        outbox.parked(&["list"]).stdout,
    ]
    .concat();
    assert!(["hunter2", "private", "\x1b"].iter().all(|text| !shown.contains(text)), "{shown}");
    if let Ok(path) = std::env::var("WALPOST_TEST_SCREENSHOT") {
        load.wait_for_more(12_000);
        chromium(walpost.port, &format!("--screenshot={path}"));
    }
}

/// Each case has a network namespace of its own, so nothing listens on this machine's interfaces.
#[test]
fn a_port_with_no_host_serves_probes_over_each_family_that_the_host_has() {
    for (set_up, hosts) in [
        ("ip address del 127.0.0.1/8 dev lo", "[::1]"),
        ("ip address del ::1/128 dev lo", "127.0.0.1"),
        ("echo 1 >/proc/sys/net/ipv6/bindv6only", "[::1] 127.0.0.1"),
    ] {
        let script = format!(
            r#"set -ef; ip link set lo up; {set_up}
            "$0" run --database-url postgres://a@[::1]:1/a --brokers [::1]:1 --listen :9464 2>log &
            trap 'kill $!' EXIT
            until grep -q 'listening on' log; do kill -0 $!; sleep 0.05; done
            for host in {hosts}; do curl -gsS -o /dev/null -w '%{{http_code}} ' "http://$host:9464/healthz"; done"#
        );
        let exit = Walpost::at("unshare", &["--net", "--map-root-user", "sh", "-c", &script])
            .args(&[binary().to_str().unwrap()])
            .env("PATH", "/usr/bin:/usr/sbin:/bin:/sbin")
            .finish();
        assert_eq!(exit.succeeds().stdout, "200 ".repeat(hosts.split(' ').count()), "{set_up}");
    }
}
