//! `DATABASE_URL` and the `PG*` variables, which `--help` does not list.
//!
//! A variable counts as read if it turns a working login into a failing one, or the reverse.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use harness::*;

use super::release;

const HBA: &str = "
    local   all postgres               trust
    host    all postgres  127.0.0.1/32 trust
    host    all scram     127.0.0.1/32 scram-sha-256
    hostssl all certified 127.0.0.1/32 cert";

/// The value `wrong` in any of these is a usage error.
const PARSED: [&str; 14] = [
    "PGCHANNELBINDING",
    "PGCONNECT_TIMEOUT",
    "PGGSSENCMODE",
    "PGHOSTADDR",
    "PGLOADBALANCEHOSTS",
    "PGPORT",
    "PGREQUIREAUTH",
    "PGSERVICE",
    "PGSSLMAXPROTOCOLVERSION",
    "PGSSLMINPROTOCOLVERSION",
    "PGSSLMODE",
    "PGSSLNEGOTIATION",
    "PGSSLSNI",
    "PGTARGETSESSIONATTRS",
];

#[test]
fn todays_binary_reads_every_connection_variable_of_the_release() {
    assert_reads_every_variable(&binary());
}

#[test]
#[ignore = "./dev compat runs it"]
fn the_release_reads_the_listed_connection_variables() {
    assert_reads_every_variable(&release::binary());
}

fn assert_reads_every_variable(binary: &Path) {
    let files = Authority::new();
    let postgres = start_with_tls_and_passwords(&files, binary);
    let (port, folder) = (postgres.port.to_string(), files.path(""));
    let [root, certificate, key, passfile, services] =
        ["root.crt", "client.crt", "client.key", "passfile", "pg_service.conf"]
            .map(|name| files.path(name));
    // Each attempt starts from these variables, with which the login works.
    let working = [
        ("PGHOST", "127.0.0.1"),
        ("PGPORT", &port),
        ("PGUSER", "postgres"),
        ("PGDATABASE", "postgres"),
        ("PGSYSCONFDIR", "/nonexistent"),
    ];
    let exit_code = |variables: &[(&str, &str)]| {
        Walpost::at(binary, &["parked", "list"])
            .envs(&working)
            .envs(variables)
            .finish()
            .code
            .unwrap()
    };

    assert_eq!(exit_code(&[("PGAPPNAME", "named")]), 0);
    let log = postgres.log();
    assert!(log.contains("application_name=named"), "PGAPPNAME is not read:\n{log}");

    for name in PARSED {
        assert_eq!(exit_code(&[(name, "wrong")]), 2, "{name}");
    }

    // In each of the following cases, the last variable is the one that is tested.
    let breaks_the_login: [&[_]; 6] = [
        &[("DATABASE_URL", "dbname=absent")],
        &[("PGHOST", "/nonexistent")],
        &[("PGUSER", "absent")],
        &[("PGDATABASE", "absent")],
        &[("PGOPTIONS", "-c absent=1")],
        &[("PGSSLMODE", "verify-ca"), ("PGSSLROOTCERT", &root), ("PGSSLCRL", &passfile)],
    ];
    let mends_the_login: [&[_]; 7] = [
        &[("PGUSER", "scram"), ("PGPASSWORD", "hunter2")],
        &[("PGUSER", "scram"), ("PGPASSFILE", &passfile)],
        &[("PGSERVICE", "shop"), ("PGSERVICEFILE", &services)],
        &[("PGSERVICE", "shop"), ("PGSYSCONFDIR", &folder)],
        &[("PGSSLMODE", "verify-ca"), ("PGSSLROOTCERT", &root)],
        &[("PGUSER", "certified"), ("PGSSLKEY", &key), ("PGSSLCERT", &certificate)],
        &[("PGUSER", "certified"), ("PGSSLCERT", &certificate), ("PGSSLKEY", &key)],
    ];
    let works_without_and_with_last = |variables: &[(&str, &str)]| {
        (exit_code(&variables[..variables.len() - 1]) == 0, exit_code(variables) == 0)
    };
    for variables in breaks_the_login {
        assert_eq!(works_without_and_with_last(variables), (true, false), "{variables:?}");
    }
    for variables in mends_the_login {
        assert_eq!(works_without_and_with_last(variables), (false, true), "{variables:?}");
    }
}

/// Also writes a client certificate, a password file and a service file to the authority's folder.
fn start_with_tls_and_passwords(files: &Authority, binary: &Path) -> Postgres {
    files.issue("server", "server", "IP:127.0.0.1", "ec", "sha256");
    files.issue("client", "certified", "", "ec", "sha256");
    fs::write(files.path("pg_service.conf"), "[shop]\ndbname=postgres\n").unwrap();
    fs::write(files.path("passfile"), "*:*:*:scram:hunter2\n").unwrap();
    fs::set_permissions(files.path("passfile"), PermissionsExt::from_mode(0o600)).unwrap();

    let settings = "ssl = on\nssl_ca_file = 'root.crt'\nlog_connections = on";
    let postgres = Postgres::create(installed("WALPOST_PG_BIN"), settings);
    for name in ["server.crt", "server.key", "root.crt"] {
        postgres.write(name, &files.read(name));
    }
    postgres.write("pg_hba.conf", HBA.as_bytes());
    let postgres = postgres.started();
    let db = postgres.connect("postgres");
    db.execute("CREATE ROLE scram SUPERUSER LOGIN PASSWORD 'hunter2'");
    db.execute("CREATE ROLE certified SUPERUSER LOGIN");
    let init = ["init", "--no-partitions", "--database-url", &db.url];
    Walpost::at(binary, &init).finish().succeeds();
    postgres
}
