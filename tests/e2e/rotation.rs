//! Passwords, users and certificates that are replaced in their files while events flow.

use harness::*;

/// Waits until events that are written from now on have been delivered.
#[track_caller]
fn wait_for_flow(outbox: &Outbox, writers: &Writers, walpost: &mut Running) {
    writers.wait_for_more(30);
    let end = outbox.db.lsn();
    wait_until("the slot has caught up", || {
        assert!(walpost.is_running(), "walpost has exited");
        outbox.db.has_confirmed(&end)
    });
}

#[track_caller]
fn finish(outbox: &Outbox, writers: Writers, walpost: Running, mode: &[&str]) {
    let count = writers.finish();
    outbox.db.wait_for_slot();
    outbox.assert_delivered(mode, count);
    assert!(!walpost.terminate().succeeds().stderr.contains("hunter2"));
}

fn cut_connections(outbox: &Outbox) {
    outbox.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'walpost'",
    );
}

fn a_url_file_is_followed(mode: &[&str]) {
    let (outbox, files) = (Outbox::plain(), SecretFiles::new());
    outbox.init(&["--role", "relay"]).succeeds();
    outbox.postgres.require_password();
    let create = |role| {
        outbox
            .sql(&format!("CREATE ROLE {role} LOGIN REPLICATION PASSWORD 'hunter2' IN ROLE relay"));
    };
    let name = |login| files.write("url", outbox.postgres.url(login, "postgres") + "\r\n");
    let has_only_sessions_of = |role| {
        outbox.db.wait_until(&format!(
            "(SELECT bool_and(usename IS NOT DISTINCT FROM '{role}') FROM pg_stat_activity WHERE application_name = 'walpost')"
        ));
    };
    create("first");
    let flags = ["--database-url-file", &name("first:hunter2"), "--log-level", "debug"];
    let mut walpost = outbox.run(mode).args(&flags).spawn();
    let writers = outbox.writers();
    wait_for_flow(&outbox, &writers, &mut walpost);

    files.remove("url");
    walpost.wait_for_log("going on with what was read before");
    cut_connections(&outbox);
    wait_for_flow(&outbox, &writers, &mut walpost);

    outbox.sql("ALTER ROLE first PASSWORD 'hunter2-new'");
    cut_connections(&outbox);
    walpost.wait_for_log("password authentication failed");
    name("first:hunter2-new");
    wait_for_flow(&outbox, &writers, &mut walpost);

    // The file names a role that does not exist yet.
    name("second:hunter2");
    walpost.wait_for_log("the new login for Postgres does not work yet");
    wait_for_flow(&outbox, &writers, &mut walpost);
    create("second");
    has_only_sessions_of("second");
    wait_for_flow(&outbox, &writers, &mut walpost);

    // The role is dropped under its sessions, before the file names another.
    let refusals = walpost.log().matches("as \"second\"").count();
    outbox.sql("DROP ROLE second");
    walpost.wait_for_log_times("as \"second\"", refusals + 1);
    create("third");
    name("third:hunter2");
    wait_for_flow(&outbox, &writers, &mut walpost);
    has_only_sessions_of("third");
    finish(&outbox, writers, walpost, mode);
}

#[test]
fn at_least_once_follows_a_new_password_and_new_roles_in_the_url_file() {
    a_url_file_is_followed(AT_LEAST_ONCE);
}

#[test]
fn exactly_once_follows_a_new_password_and_new_roles_in_the_url_file() {
    a_url_file_is_followed(EXACTLY_ONCE);
}

#[test]
fn a_url_file_that_names_another_address_is_followed() {
    let (outbox, files) = (Outbox::plain(), SecretFiles::new());
    let proxy = Proxy::to(outbox.postgres.port);
    let path = files.write("url", format!("postgres://postgres@127.0.0.1:{}/postgres", proxy.port));
    let mut walpost = outbox.stream(&["--database-url-file", &path]);
    files.write("url", outbox.postgres.url("postgres", "template1"));
    walpost.wait_for_log("does not work yet: this database has no table");
    files.write("url", &outbox.db.url);
    walpost.wait_for_log("the login for Postgres has changed");
    drop(proxy);
    outbox.insert(1..=10, 2);
    outbox.db.wait_for_slot();
    outbox.assert_delivered(AT_LEAST_ONCE, 10);
}

#[test]
fn a_password_comes_from_its_file_or_command_for_each_new_connection() {
    let (outbox, files) = (Outbox::plain(), SecretFiles::new());
    outbox.postgres.require_password();
    let path = files.path("password");
    let command = format!("echo hunter2 >&2; cat {path}");
    let sources = [["--database-password-file", &path], ["--database-password-command", &command]];
    outbox.catch_up(&sources[0]).exits(2, &["cannot read"]);
    for (round, source) in (0..).zip(&sources) {
        files.write("password", "hunter2-wrong\n");
        outbox
            .catch_up(source)
            .exits(4, &[&format!("correct the password that {} gives", source[0])]);
        outbox.sql("ALTER ROLE postgres PASSWORD ' hunter2 é'");
        files.write("password", " hunter2 é\r\n");
        let mut walpost = outbox.stream(source);
        outbox.sql("ALTER ROLE postgres PASSWORD 'hunter2-new'");
        files.remove("password");
        cut_connections(&outbox);
        walpost.wait_for_log("waiting_for=\"postgres\"");
        walpost
            .wait_for_log(["password authentication failed", "has failed (exit status: 1)"][round]);
        files.write("password", "hunter2-new");
        outbox.insert(round as u32 + 1..=round as u32 + 1, 1);
        outbox.db.wait_for_slot();
        assert!(!walpost.terminate().succeeds().stderr.contains("hunter2"));
    }
    outbox.assert_delivered(AT_LEAST_ONCE, 2);
    let unknown = outbox.catch_up(&["--database-password-command", "no-such-program hunter2"]);
    assert!(!unknown.exits(4, &["is not found"]).stderr.contains("hunter2"));
}

#[test]
fn a_slow_password_command_gets_its_time_and_one_that_hangs_ends_with_walpost() {
    let (outbox, files) = (Outbox::plain(), SecretFiles::new());
    // The command is slower than all of Postgres's limits together, at its second run, which is the walsender's.
    let slow = format!(
        "cd {}; echo >> runs; [ $(wc -l < runs) != 2 ] || sleep 4; echo hunter2",
        files.path("")
    );
    let flags = ["--leader-timeout", "3s", "--database-password-command", &slow];
    let leader = outbox.run(&flags).env("PGCONNECT_TIMEOUT", "1").spawn();
    wait_until("it leads", || leader.log().contains("streaming"));
    assert!(!leader.log().contains("does not answer on a replication connection"));

    let hanging = format!("sleep 1000 & echo $! > {}; wait", files.path("pid"));
    let doctor = outbox.command("doctor", &["--database-password-command", &hanging]).spawn();
    wait_until("the command runs", || !files.lines("pid").is_empty());
    drop(doctor);
    let program = format!("/proc/{}/exe", files.lines("pid")[0]);
    wait_until("the command has ended", || std::fs::read_link(&program).is_err());
}

#[test]
fn a_standby_whose_secret_is_late_lets_the_slot_go_and_does_not_exit() {
    for mode in MODES {
        let (outbox, files) = (Outbox::plain(), SecretFiles::new());
        let users = ScramUsers(outbox.kafka);
        let leader = outbox.stream(mode);
        let path = files.write("kafka", users.properties("relay", "hunter2-old"));
        let run = Walpost::new(&["run", "--database-url", &outbox.db.url, "--kafka-config", &path]);
        let mut standby = run.args(mode).spawn();
        standby.wait_for_log("standing by");
        leader.terminate().succeeds();
        outbox.insert(1..=10, 2);
        standby.wait_for_log("invalid credentials");
        let _leader = outbox.run(mode).spawn();
        outbox.db.wait_for_slot();
        outbox.assert_delivered(mode, 10);
        standby.terminate().succeeds();
    }
}

#[test]
fn files_that_are_pipes_are_read_once() {
    let (outbox, files) = (Outbox::plain(), SecretFiles::new());
    let brokers = format!("bootstrap.servers={}", outbox.kafka.brokers());
    for (name, text) in [("url", outbox.db.url.clone()), ("kafka", brokers)] {
        let path = files.path(name);
        nix::unistd::mkfifo(&*path, nix::sys::stat::Mode::S_IRWXU).unwrap();
        std::thread::spawn(move || std::fs::write(path, text));
    }
    outbox.insert(1..=3, 1);
    let flags = ["--database-url-file", &files.path("url"), "--kafka-config", &files.path("kafka")];
    Walpost::new(&["run", "--until-caught-up"]).args(&flags).finish().succeeds();
    outbox.assert_delivered(AT_LEAST_ONCE, 3);
}

fn kafka_passwords_are_followed(mode: &[&str], [first, second]: [&str; 2]) {
    let (outbox, files) = (Outbox::plain(), SecretFiles::new());
    let users = ScramUsers(outbox.kafka);
    users.set_password(first, "hunter2");
    let path = files.write("kafka", users.properties(first, "hunter2"));
    let url = files.write("url", &outbox.db.url);
    let run = Walpost::new(&["run", "--database-url-file", &url, "--kafka-config", &path]);
    let mut walpost = run.args(mode).args(&["--log-level", "debug"]).spawn();
    let writers = outbox.writers();
    wait_for_flow(&outbox, &writers, &mut walpost);

    // The broker refuses the old password before the file has the new one.
    files.remove("kafka");
    users.set_password(first, "hunter2-new");
    walpost.wait_for_log("Kafka refuses the login");
    files.write("kafka", users.properties(first, "hunter2-new"));
    wait_for_flow(&outbox, &writers, &mut walpost);

    // The file names a user that does not exist yet. A new role of Postgres has to wait for it.
    files.write("kafka", users.properties(second, "hunter2") + "batch.size=1000");
    walpost.wait_for_log("batch.size has changed in --kafka-config, and needs a restart");
    outbox.sql("CREATE ROLE second SUPERUSER LOGIN");
    files.write("url", outbox.postgres.url("second", "postgres"));
    walpost.wait_for_log("the new login for Kafka does not work yet");
    wait_for_flow(&outbox, &writers, &mut walpost);
    users.set_password(second, "hunter2");
    walpost.wait_for_log("the login for Postgres and Kafka has changed");
    users.remove(first);
    wait_for_flow(&outbox, &writers, &mut walpost);
    finish(&outbox, writers, walpost, mode);
}

#[test]
fn at_least_once_follows_a_new_password_and_a_new_user_of_kafka() {
    kafka_passwords_are_followed(AT_LEAST_ONCE, [SUPER_USERS[0], SUPER_USERS[1]]);
}

#[test]
fn exactly_once_follows_a_new_password_and_a_new_user_of_kafka() {
    kafka_passwords_are_followed(EXACTLY_ONCE, [SUPER_USERS[2], SUPER_USERS[3]]);
}

#[test]
fn a_new_client_certificate_is_used_once_its_key_is_there_too() {
    let authority = Kafka::shared().authority();
    for (name, user) in [("stranger", "stranger"), ("old", "admin"), ("new", "admin")] {
        authority.issue(name, user, "", "ec", "sha256");
    }
    for mode in MODES {
        let (outbox, files) = (Outbox::plain(), SecretFiles::new());
        let install = |name, kind| files.write(kind, authority.read(&format!("{name}.{kind}")));
        let properties = [
            format!("ssl.ca.location={}", outbox.kafka.root_certificate()),
            format!("ssl.certificate.location={}", install("stranger", "crt")),
            format!("ssl.key.location={}", install("stranger", "key")),
        ];
        let brokers = format!("SSL://{}", outbox.kafka.certificate_broker());
        let run = Walpost::new(&["run", "--database-url", &outbox.db.url, "--brokers", &brokers]);
        let mut walpost = run.args(mode).args(&["-X", &properties.join("\n")]).spawn();
        let writers = outbox.writers();
        // Events flow only under another certificate than the first.
        walpost.wait_for_log("is forbidden");
        install("old", "key");
        install("old", "crt");
        wait_for_flow(&outbox, &writers, &mut walpost);

        let count = |walpost: &Running, text| walpost.log().matches(text).count();
        let (kept, changed) =
            ("going on with what was read before", "the login for Kafka has changed");
        let (times_kept, times_changed) = (count(&walpost, kept), count(&walpost, changed));
        install("new", "crt");
        walpost.wait_for_log_times(kept, times_kept + 1);
        wait_for_flow(&outbox, &writers, &mut walpost);
        install("new", "key");
        walpost.wait_for_log_times(changed, times_changed + 1);
        wait_for_flow(&outbox, &writers, &mut walpost);
        finish(&outbox, writers, walpost, mode);
    }
}
