//! Connection strings. psql is the judge: both of walpost's connections must get in exactly when it does.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use harness::*;

const HBA: &str = "
    local     all postgres                trust
    local     all scram                   scram-sha-256
    host      all scram     127.0.0.1/32  scram-sha-256
    host      all md5       127.0.0.1/32  md5
    host      all clear     127.0.0.1/32  password
    hostssl   all only_tls  127.0.0.1/32  scram-sha-256
    hostnossl all no_tls    127.0.0.1/32  scram-sha-256
    hostssl   all certified 127.0.0.1/32  cert";

/// Has the characters that need escaping in a URL and in the password file.
const SECRET: &str = "hunter2:@/é\\";
const SECRET_IN_URL: &str = "hunter2%3A%40%2F%C3%A9%5C";

struct Server {
    postgres: Postgres,
    authority: Authority,
}

impl Server {
    /// `certificate` is its common name, alternative names, key type and digest; `None` is no TLS.
    fn start(certificate: Option<[&str; 4]>) -> Self {
        let authority = Authority::new();
        let tls = certificate.map_or("", |_| "ssl = on\nssl_ca_file = 'root.crt'");
        let postgres = Postgres::create(installed("WALPOST_PG_BIN"), tls);
        if let Some([common_name, alt_names, key, digest]) = certificate {
            authority.issue("server", common_name, alt_names, key, digest);
            for file in ["server.crt", "server.key", "root.crt"] {
                postgres.write(file, &authority.read(file));
            }
        }
        postgres.write("pg_hba.conf", HBA.as_bytes());
        let postgres = postgres.started();
        let db = postgres.connect("postgres");
        for role in ["scram", "clear", "only_tls", "no_tls", "certified", "md5"] {
            let hashing = if role == "md5" { "md5" } else { "scram-sha-256" };
            db.execute(&format!("SET password_encryption = '{hashing}'; CREATE ROLE {role} SUPERUSER LOGIN PASSWORD '{SECRET}'"));
        }
        let socket =
            format!("host={} port={} user=postgres", postgres.server.dir.display(), postgres.port);
        Walpost::new(&["init", "--no-partitions", "--database-url", &socket]).finish().succeeds();
        Self { postgres, authority }
    }

    fn with_tls() -> Self {
        Self::start(Some(["server", "DNS:localhost", "rsa", "sha256"]))
    }

    /// Tries `settings` on top of a working login.
    #[track_caller]
    fn gets_in(&self, settings: &str) -> bool {
        let settings = settings.replace("$ca/", &self.authority.path(""));
        let login = format!(
            "host=localhost hostaddr=127.0.0.1 port={} dbname=postgres user=scram {settings}",
            self.postgres.port
        );
        self.agrees_with_psql(&login, &[("PGPASSWORD", SECRET)])
    }

    #[track_caller]
    fn agrees_with_psql(&self, text: &str, env: &[(&str, &str)]) -> bool {
        // Always the same psql: that of 14 knows no IP addresses in certificates.
        let mut psql = Command::new(installed("WALPOST_TEST_PG18_BIN").join("psql"));
        psql.env_clear().env("HOME", &self.postgres.server.dir);
        psql.envs(env.iter().copied())
            .args(["-w", "-c", ""])
            .args((!text.is_empty()).then_some(text));
        let expected = psql.output().unwrap().status.success();

        let brokers = Kafka::shared().brokers();
        for command in [&["init"][..], &["run", "--brokers", &brokers]] {
            let walpost =
                Walpost::new(command).args(&["--database-url", text, "--log-level", "debug"]);
            let mut walpost = walpost.envs(env).spawn();
            let has_said = |walpost: &Running, text| walpost.log().contains(text);
            wait_until("it is in or not", || {
                !walpost.is_running()
                    || has_said(&walpost, "INFO streaming")
                    || has_said(&walpost, "cannot connect")
            });
            let got_in = has_said(&walpost, "INFO streaming") || walpost.output().contains("found");
            assert_eq!(got_in, expected, "{} with {text:?}", command[0]);
            assert!(!has_said(&walpost, "hunter2"));
        }
        expected
    }
}

const MODES: [&str; 6] = ["disable", "allow", "prefer", "require", "verify-ca", "verify-full"];

/// One character for each of `MODES`: whether it gets in.
fn each_mode(server: &Server, settings: &str) -> String {
    MODES
        .iter()
        .map(|mode| if server.gets_in(&format!("sslmode={mode} {settings}")) { 'y' } else { '-' })
        .collect()
}

#[test]
fn each_sslmode_does_as_in_psql() {
    let server = Server::with_tls();
    let stranger = Authority::new();
    let wrong_root = format!("sslrootcert={}", stranger.path("root.crt"));
    assert_eq!(each_mode(&server, "sslrootcert=$ca/root.crt"), "yyyyyy");
    assert_eq!(each_mode(&server, ""), "yyyy--");
    assert_eq!(each_mode(&server, &wrong_root), "yyy---");
    assert_eq!(each_mode(&server, "sslrootcert=$ca/root.crt host=127.0.0.1"), "yyyyy-");
    assert_eq!(each_mode(&server, "sslrootcert=$ca/root.crt user=only_tls"), "-yyyyy");
    assert_eq!(each_mode(&server, "sslrootcert=$ca/root.crt user=no_tls"), "yyy---");
    assert_eq!(each_mode(&Server::start(None), "sslrootcert=$ca/root.crt"), "yyy---");
}

#[test]
fn scram_binds_to_rsa_and_ecdsa_certificates_under_either_hash() {
    for certificate in [
        ["server", "IP:127.0.0.1", "rsa", "sha256"],
        ["server", "DNS:127.0.0.1", "rsa", "sha384"],
        ["127.0.0.1", "", "ec", "sha256"],
        ["127.0.0.1", "DNS:other", "ec", "sha384"],
    ] {
        let server = Server::start(Some(certificate));
        assert_eq!(
            each_mode(&server, "sslrootcert=$ca/root.crt host=127.0.0.1 channel_binding=require"),
            "--yyyy"
        );
    }
}

#[test]
fn each_login_method_does_as_in_psql() {
    let server = Server::with_tls();
    server.authority.issue("client", "certified", "", "ec", "sha256");
    server.authority.openssl("pkey -in client.key -aes256 -passout pass:hunter2 -out locked.key");
    fs::write(server.authority.path("open.key"), server.authority.read("client.key")).unwrap();
    fs::set_permissions(server.authority.path("open.key"), fs::Permissions::from_mode(0o644))
        .unwrap();
    for (settings, works) in [
        ("channel_binding=disable sslmode=require", true),
        ("password=hunter2-wrong", false),
        ("user=md5", true),
        ("user=md5 password=hunter2-wrong", false),
        ("user=md5 channel_binding=require", false),
        ("user=clear", true),
        ("user=clear channel_binding=require", false),
        ("user=certified", false),
        ("user=certified sslcert=$ca/client.crt sslkey=$ca/client.key", true),
        ("user=certified sslcert=$ca/client.crt sslkey=$ca/open.key", false),
        ("user=certified sslcert=$ca/client.crt sslkey=$ca/locked.key sslpassword=hunter2", true),
        (
            "user=certified sslcert=$ca/client.crt sslkey=$ca/locked.key sslpassword=hunter2-wrong",
            false,
        ),
        ("dbname=absent", false),
    ] {
        assert_eq!(server.gets_in(settings), works, "{settings}");
    }

    let login = |settings| {
        format!("host=127.0.0.1 port={} dbname=postgres {settings}", server.postgres.port)
    };
    let run = |settings| {
        Walpost::new(&[
            "run",
            "--brokers",
            &Kafka::shared().brokers(),
            "--database-url",
            &login(settings),
        ])
        .finish()
    };
    run("user=scram password=wrong").exits(4, &["password authentication failed", ".pgpass"]);
    run("user=scram").exits(4, &["none was given"]);
    run("user=clear password=x require_auth=scram-sha-256").exits(4, &["require_auth"]);
}

#[test]
fn urls_variables_sockets_and_the_password_file_do_as_in_psql() {
    let server = Server::start(None);
    let (port, socket) =
        (server.postgres.port.to_string(), server.postgres.server.dir.display().to_string());
    for url in [
        format!("postgres://scram:{SECRET_IN_URL}@127.0.0.1:{port}/postgres"),
        format!(
            "postgresql://scram:{SECRET_IN_URL}@{}:{port}/postgres",
            socket.replace('/', "%2F")
        ),
        format!(
            "postgres:///postgres?host={socket}&port={port}&user=scram&password={SECRET_IN_URL}&sslmode=require"
        ),
        format!(
            "host = localhost port={port} dbname=postgres user=scram password='{}'",
            SECRET.replace('\\', "\\\\")
        ),
    ] {
        assert!(server.agrees_with_psql(&url, &[]), "{url}");
    }

    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        format!("# note\r\n\r\n*:1:*:*:wrong\r\n127.0.0.1:{port}:*:scram:hunter2\\:@/é\\\\\r\n"),
    )
    .unwrap();
    let env = [
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", &port),
        ("PGUSER", "scram"),
        ("PGDATABASE", "postgres"),
        ("PGPASSFILE", file.path().to_str().unwrap()),
    ];
    assert!(server.agrees_with_psql("", &env));
    fs::write(&file, [&b"# caf\xe9\n"[..], &fs::read(&file).unwrap()].concat()).unwrap();
    assert!(server.agrees_with_psql("", &env));
    assert!(!server.agrees_with_psql("", &[&env[..], &[("PGSSLMODE", "require")]].concat()));
    assert!(!server.agrees_with_psql("user=md5", &env));
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    assert!(!server.agrees_with_psql("", &env));
}

#[test]
fn the_variables_that_tighten_security_do_as_in_psql() {
    let signature = "sha384 -sigopt rsa_padding_mode:pss";
    let server = Server::start(Some(["server", "DNS:localhost", "rsa", signature]));
    assert!(server.gets_in("channel_binding=require"));

    let authority = &server.authority;
    let settings =
        "[ca]\ndefault_ca = it\n[it]\ndatabase = index\ndefault_md = sha256\ndefault_crl_days = 9";
    fs::write(authority.path("ca.cnf"), settings).unwrap();
    fs::write(authority.path("index"), "").unwrap();
    let as_authority = |what: &str| {
        authority.openssl(&format!("ca -config ca.cnf -cert root.crt -keyfile root.key {what}"))
    };
    let publish_list = |directory: &str| {
        fs::create_dir(authority.path(directory)).unwrap();
        as_authority(&format!("-gencrl -out {directory}/root.crl"));
        authority.openssl(&format!("rehash {directory}"));
        authority.path(directory)
    };
    let nothing_revoked = publish_list("before");
    as_authority("-revoke server.crt");
    let revoked = publish_list("after");
    authority.issue("client", "certified", "", "ec", "sha256");

    let directory = &server.postgres.server.dir;
    let owner = fs::metadata(directory.join("data")).unwrap().uid();
    let owner = nix::unistd::User::from_uid(owner.into()).unwrap().unwrap().name;
    let socket = format!("host={}", directory.display());
    let verified = format!("sslmode=verify-full sslrootcert={}", authority.path("root.crt"));
    let [certificate, key] = ["client.crt", "client.key"].map(|file| authority.path(file));
    let certified = format!("user=certified sslcert={certificate} sslkey={key}");
    for (settings, variable, value, works) in [
        (&*verified, "PGSSLCRLDIR", &*nothing_revoked, true),
        (&verified, "PGSSLCRLDIR", &revoked, false),
        ("user=no_tls", "PGREQUIRESSL", "1", false),
        ("user=no_tls sslmode=prefer", "PGREQUIRESSL", "1", true),
        ("user=no_tls requiressl=1", "PGSSLMODE", "prefer", false),
        (&socket, "PGREQUIREPEER", &owner, true),
        (&socket, "PGREQUIREPEER", "somebody", false),
        (&certified, "PGSSLCERTMODE", "disable", false),
    ] {
        let port = server.postgres.port;
        let text = format!("host=localhost port={port} dbname=postgres user=scram {settings}");
        let got_in = server.agrees_with_psql(&text, &[("PGPASSWORD", SECRET), (variable, value)]);
        assert_eq!(got_in, works, "{variable}={value} with {settings}");
    }

    server.postgres.connect("postgres").execute("ALTER ROLE scram PASSWORD 'pa?hunter2=x'");
    let url = format!("postgres://scram:pa?hunter2=x@localhost:{}/postgres", server.postgres.port);
    assert!(server.agrees_with_psql(&url, &[]));
}

#[test]
fn another_drivers_url_is_corrected_in_one_message() {
    let outbox = Outbox::bare();
    outbox
        .sql(r#"CREATE SCHEMA "My App"; CREATE TABLE "My App".outbox (topic text, payload json)"#);
    let server = format!("127.0.0.1:{}/postgres", outbox.postgres.port);
    let prisma =
        format!("postgresql://postgres:hunter2@{server}?schema=My%20App&connection_limit=5");
    let refused = Walpost::new(&["init"]).env("DATABASE_URL", &prisma).finish();
    refused.exits(2, &["connection_limit"]).advice().follow(&outbox.db).succeeds();
    assert!(!outbox.has_table("public.outbox"));

    for url in [
        prisma.clone(),
        format!("postgresql+psycopg://postgres:hunter2@{server}"),
        format!("jdbc:postgresql://{server}?user=postgres&password=hunter2&ApplicationName=shop"),
    ] {
        outbox.sql(r#"INSERT INTO "My App".outbox VALUES ($topic, '1')"#);
        let run =
            Walpost::new(&["run", "--database-url", &url, "--brokers", &outbox.kafka.brokers()]);
        let refused = run.finish();
        assert!(!refused.stderr.contains("hunter2"), "{}", refused.stderr);
        refused.exits(2, &["another driver"]).advice().follow(&outbox.db).succeeds();
    }
    assert_eq!(outbox.values(), ["1"; 3]);
}

#[test]
fn several_hosts_are_tried_until_one_has_the_wanted_session() {
    let outbox = Outbox::new();
    let standby = Postgres::create(installed("WALPOST_PG_BIN"), "");
    standby.write("standby.signal", b"");
    let standby = standby.started();
    let url = |attrs| {
        let hosts = format!(
            "127.0.0.1:{},127.0.0.1:{},127.0.0.1:{}",
            free_port(),
            standby.port,
            outbox.postgres.port
        );
        format!("postgres://postgres@{hosts}/postgres?target_session_attrs={attrs}")
    };
    let init = |attrs| Walpost::new(&["init", "--database-url", &url(attrs)]).finish();
    for attrs in ["standby", "read-only", "prefer-standby"] {
        init(attrs).exits(4, &[&format!("{} is a standby", standby.port)]);
    }
    for (number, attrs) in [(1, "primary"), (2, "read-write"), (3, "any")] {
        init(attrs).succeeds();
        outbox.insert(number..=number, 1);
        Walpost::new(&[
            "run",
            "--until-caught-up",
            "--database-url",
            &url(attrs),
            "--brokers",
            &outbox.kafka.brokers(),
        ])
        .finish()
        .succeeds();
    }
    assert_eq!(outbox.values(), ["1", "2", "3"]);
    standby.stop("fast");
    init("prefer-standby").succeeds();
    init("standby").exits(5, &["Connection refused", "it is not a standby"]);
}

#[test]
fn a_backlog_streams_over_tls() {
    let server = Server::with_tls();
    let mut outbox = Outbox::bare_on(server.postgres, Kafka::shared());
    outbox.db.url = format!(
        "{}?sslmode=require&password={SECRET_IN_URL}",
        outbox.postgres.url("only_tls", "postgres")
    );
    outbox.insert(1..=20_000, 10);
    outbox.catch_up(&[]).succeeds();
    assert_eq!(assert_complete_and_ordered(&outbox.records(), 20_000), 0);
}

/// Starts PgBouncer before the outbox's server, with `extra` as its last settings, and gives its URL.
fn pgbouncer(outbox: &Outbox, extra: &str) -> (BackgroundProcess, String) {
    let (port, dir) = (free_port(), &outbox.postgres.server.dir);
    let settings = format!(
        "[databases]\n* = host=127.0.0.1 port={} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
         listen_port = {port}\nunix_socket_dir =\nauth_type = any\n{extra}\n",
        outbox.postgres.port
    );
    outbox.postgres.write("pgbouncer.ini", settings.as_bytes());
    let binary = installed("WALPOST_TEST_PGBOUNCER").display().to_string();
    let mut command = vec![binary, dir.join("data/pgbouncer.ini").display().to_string()];
    if nix::unistd::Uid::effective().is_root() {
        command.extend(["-u".into(), "postgres".into()]);
    }
    let pooler = BackgroundProcess::spawn(&dir.join("pgbouncer.log"), &command);
    wait_until("PgBouncer listens", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    (pooler, format!("postgres://postgres@127.0.0.1:{port}/postgres"))
}

#[test]
fn a_pgbouncer_that_cannot_pass_replication_is_named() {
    let mut outbox = Outbox::new();
    let version = Command::new(installed("WALPOST_TEST_PGBOUNCER")).arg("--version").output();
    let can_pass = String::from_utf8_lossy(&version.unwrap().stdout).as_ref() >= "PgBouncer 1.23";
    // Before 1.23 it refuses the parameter. Told to ignore it, it gives an ordinary connection.
    for extra in ["", "ignore_startup_parameters = replication"] {
        let (_pooler, url) = pgbouncer(&outbox, extra);
        outbox.db.url = url;
        let run = outbox.catch_up(&[]);
        match can_pass {
            true => run.succeeds(),
            false => run.exits(4, &["looks like a pooler", "straight at Postgres"]),
        };
    }
}

#[test]
fn ordinary_queries_pass_a_pgbouncer_that_pools_by_transaction() {
    let mut outbox = Outbox::new();
    outbox.sql("INSERT INTO outbox (topic) VALUES ('a b')");
    outbox.catch_up(PARK).succeeds();
    // Each transaction gets a session that has forgotten every prepared statement.
    let (_pooler, url) = pgbouncer(
        &outbox,
        "pool_mode = transaction\nserver_reset_query = DISCARD ALL\nserver_reset_query_always = 1",
    );
    outbox.db.url = url;
    let status = outbox.status(&["--json", "--no-age"]).finish().json();
    assert_eq!(status["parked"]["events"], 1);
    assert_eq!(outbox.parked(&["skip", "--topic", "a b", "--json"]).json()["events"], 1);
}
