//! The table that goes into a migration, and the roles of the owner, the application and the relay.

use std::process::Command;

use harness::*;
use postgres::{Client, NoTls};

use super::init::assert_flows;

fn init(url: &str, flags: &[&str]) -> Exit {
    Walpost::new(&["init", "--database-url", url]).args(flags).finish()
}

fn run_as(url: &str, sql: &str) -> Result<(), String> {
    let result = Client::connect(url, NoTls).unwrap().batch_execute(sql);
    result.map_err(|error| format!("{error:?}"))
}

/// Runs the SQL and the commands under "Roles" in docs/setup.md, and gives the database that they made.
fn follow_the_recipe(postgres: Postgres) -> Outbox<'static> {
    let mut outbox = Outbox::bare_on(postgres, Kafka::shared());
    let [roles, set_up, run, write] = &from_setup_page("Roles")[..] else { panic!("four steps") };
    let url = |role| outbox.postgres.url(role, "shop");
    let shell = |script: &str| {
        let folders = [binary().parent().unwrap().into(), outbox.postgres.server.bin.clone()];
        let mut shell = Command::new("/bin/sh");
        shell.env_clear().env("PATH", std::env::join_paths(folders).unwrap());
        shell.env("OWNER_URL", url("shop_owner")).env("RELAY_URL", url("shop_relay"));
        shell.env("BROKERS", outbox.kafka.brokers()).env("WALPOST_UNTIL_CAUGHT_UP", "true");
        succeeds(shell.args(["-e", "-c", script]))
    };
    roles.lines().for_each(|statement| outbox.sql(statement));
    outbox.sql("REVOKE ALL ON DATABASE shop FROM PUBLIC");
    shell(set_up);
    run_as(&url("shop_app"), &write.replace("orders", &outbox.topic)).unwrap();
    shell(run);
    assert_eq!(outbox.records()[0].header("aggregate-version"), Some("1"));
    outbox.db = outbox.postgres.connect("shop");
    outbox
}

/// Each privilege that is granted to the role by name.
fn grants_of(db: &Database, role: &str) -> Vec<String> {
    db.column(&format!(
        "SELECT privilege_type || ' ' || name FROM (
             SELECT relname, relacl FROM pg_class UNION ALL SELECT proname, proacl FROM pg_proc
             UNION ALL SELECT nspname, nspacl FROM pg_namespace UNION ALL SELECT datname, datacl FROM pg_database
         ) objects (name, acl), aclexplode(acl) WHERE grantee = '{role}'::regrole ORDER BY 1"
    ))
}

#[test]
fn the_documented_roles_can_do_their_own_work_and_no_more() {
    let mut outbox = follow_the_recipe(Postgres::start("autovacuum = off"));
    let [owner, app, relay] =
        ["shop_owner", "shop_app", "shop_relay"].map(|role| outbox.postgres.url(role, "shop"));

    // Before Postgres 15 a database's owner does not own this schema, and so cannot grant its use.
    outbox.sql("ALTER SCHEMA public OWNER TO shop_owner");
    outbox.sql("SET ROLE shop_owner; ALTER TABLE outbox ADD number serial; RESET ROLE");
    let deploy =
        || _ = init(&owner, &["--app-role", "shop_app", "--role", "shop_relay"]).succeeds();
    deploy();
    run_as(&app, &outbox.with_topic("INSERT INTO outbox (topic) VALUES ($topic) RETURNING *"))
        .unwrap();
    let needed = [
        "CONNECT shop",
        "EXECUTE next_version",
        "INSERT outbox",
        "SELECT outbox",
        "USAGE outbox_number_seq",
        "USAGE public",
        "USAGE walpost",
    ];
    assert_eq!(grants_of(&outbox.db, "shop_app"), needed);
    assert!(
        run_as(&relay, "INSERT INTO outbox (topic) VALUES ('t')").unwrap_err().contains("denied")
    );

    // A deploy that has nothing to grant writes nothing, and so takes no transaction id.
    let next_id = || outbox.db.value("SELECT pg_snapshot_xmax(pg_current_snapshot())");
    let before = next_id();
    deploy();
    assert_eq!(next_id(), before);

    outbox.db.url = relay;
    outbox.catch_up(PARK).succeeds();
    outbox.verify(&[]).succeeds();
    outbox.parked(&["list"]).succeeds();
    outbox.maintain().succeeds();
    outbox.drop_slot();
    outbox.db.url = owner;
    outbox.recover(&[]).succeeds();
    assert_eq!(outbox.records().len(), 2);
}

/// An owner with CREATEROLE may give REPLICATION to a role of its own making only from Postgres 16.
#[test]
fn init_makes_the_roles_or_says_what_a_superuser_must_run() {
    for bin in ["WALPOST_PG_BIN", "WALPOST_TEST_PG18_BIN"] {
        let mut outbox = follow_the_recipe(Postgres::create(installed(bin), "").started());
        let may_give_replication =
            outbox.db.value("SELECT current_setting('server_version_num')::int >= 160000") == "t";
        let owner = outbox.postgres.url("shop_owner", "shop");
        let refused = init(&owner, &["--app-role", "\"App's\"", "--role", "second"]);
        refused.exits(4, &["CREATE ROLE \"App's\" LOGIN;", "ALTER ROLE second REPLICATION;"]);
        assert!(!refused.stderr.contains("SQLSTATE"), "{}", refused.stderr);
        refused.advice().follow(&outbox.db).succeeds();

        outbox.sql("ALTER ROLE shop_owner CREATEROLE; CREATE ROLE not_its_own LOGIN");
        let made = init(&owner, &["--app-role", "writer", "--role", "third"]);
        if !may_give_replication {
            made.exits(4, &["CREATE ROLE third LOGIN;"]).advice().follow(&outbox.db).succeeds();
        } else {
            made.succeeds();
        }
        init(&owner, &["--role", "not_its_own"])
            .exits(4, &[])
            .advice()
            .follow(&outbox.db)
            .succeeds();

        let replicating = "SELECT rolname FROM pg_roles WHERE rolreplication AND rolname !~ 'postgres|shop' ORDER BY 1";
        assert_eq!(outbox.db.column(replicating), ["not_its_own", "second", "third"]);
        assert_eq!(grants_of(&outbox.db, "writer"), grants_of(&outbox.db, "shop_app"));
        outbox.db.url = outbox.postgres.url("second", "shop");
        assert_flows(&outbox, "outbox", &[]);
    }
}

#[test]
fn init_as_a_superuser_serves_wherever_it_is_advised() {
    let mut outbox = Outbox::bare();
    outbox.sql("CREATE ROLE deploy LOGIN REPLICATION; CREATE ROLE app LOGIN");
    // The last of these is not foreseen, so the server itself refuses.
    let no_language =
        "GRANT CREATE ON DATABASE third TO deploy; GRANT CREATE ON SCHEMA public TO deploy;
                       REVOKE USAGE ON LANGUAGE plpgsql FROM PUBLIC";
    let cases = [
        ("first", "deploy", "", "lacks privileges", "$OWNER_URL"),
        ("second", "app", "", "lacks privileges", "the application's role"),
        ("third", "deploy", no_language, "permission denied for language", "$OWNER_URL"),
    ];
    for (name, role, change, says, way) in cases {
        outbox.sql(&format!("CREATE DATABASE {name}"));
        outbox.db = outbox.postgres.connect(name);
        outbox.sql(change);
        let refused = init(&outbox.postgres.url(role, name), &["--no-partitions", "--slot", name]);
        let advice = refused.exits(4, &[says]).advice().choosing(way);
        advice.env("OWNER_URL", &outbox.db.url).follow(&outbox.db).succeeds();
        outbox.db.url = outbox.postgres.url("deploy", name);
        assert_flows(&outbox, "outbox", &["--slot", name]);
    }
    assert_eq!(outbox.db.value("SELECT rolreplication FROM pg_roles WHERE rolname = 'app'"), "f");
}

#[test]
fn init_finds_what_would_keep_the_relays_role_out() {
    let mut outbox = Outbox::bare();
    outbox.sql("CREATE ROLE \"Relay\" LOGIN; ALTER ROLE postgres PASSWORD 'own'; REVOKE CONNECT ON DATABASE postgres FROM PUBLIC");
    let owner = outbox.postgres.url("postgres:own", "postgres");
    let relay = outbox.postgres.url("Relay:own", "postgres");
    let init = || init(&owner, &["--no-partitions", "--role", "\"Relay\""]);
    let write_rule = |outbox: &Outbox, rule: &str| {
        let rules = format!("local all all trust\nhost all postgres 127.0.0.1/32 trust\n{rule}\n");
        outbox.postgres.write("pg_hba.conf", rules.as_bytes());
    };
    let write = "CREATE TEMP TABLE t ()";
    let refusal = || match Client::connect(&relay, NoTls).and_then(|mut it| it.batch_execute(write))
    {
        Ok(()) => String::new(),
        Err(error) => format!("{error:?}"),
    };
    outbox.db.url = relay.clone();

    // The keyword replication covers only physical replication.
    write_rule(&outbox, "host replication all 127.0.0.1/32 trust");
    outbox.sql("SELECT pg_reload_conf()");
    wait_until("pg_hba.conf is read", || refusal().contains("no pg_hba.conf entry"));
    let advice =
        init().exits(0, &["would not start on this host", "no pg_hba.conf entry"]).advice();
    write_rule(&outbox, "host all all 127.0.0.1/32 scram-sha-256");
    advice.follow(&outbox.db);
    wait_until("pg_hba.conf is read", || refusal().contains("password authentication failed"));
    init().exits(0, &["asks for its password, and it has none"]);
    outbox.sql("ALTER ROLE \"Relay\" PASSWORD 'own'");
    assert_eq!(init().succeeds().stderr, "");

    let faults = [
        ("ROLE \"Relay\" NOLOGIN", "may not log in"),
        ("ROLE \"Relay\" VALID UNTIL '2001-01-01'", "has expired"),
        ("ROLE \"Relay\" CONNECTION LIMIT 0", "its connection limit is 0"),
        ("DATABASE postgres CONNECTION LIMIT 1", "limit of the database is 1"),
        ("ROLE \"Relay\" SET default_transaction_read_only = on", "read-only"),
    ];
    for (fault, says) in faults {
        outbox.sql(&format!("ALTER {fault}"));
        assert_ne!(refusal(), "", "{fault}");
        init().exits(0, &["would fail as role \"Relay\"", says]).advice().follow(&outbox.db);
        assert_eq!((refusal(), &*init().succeeds().stderr), (String::new(), ""), "{fault}");
    }
    assert_flows(&outbox, "outbox", &[]);

    // A role that is connected has a host from which it is admitted.
    let _session = Client::connect(&relay, NoTls).unwrap();
    write_rule(&outbox, "");
    outbox.sql("SELECT pg_reload_conf()");
    wait_until("pg_hba.conf is read", || refusal().contains("no pg_hba.conf entry"));
    assert_eq!(init().succeeds().stderr, "");
}

#[test]
fn init_as_the_application_names_the_role_that_should_run_it() {
    let mut outbox = Outbox::bare();
    outbox.sql("CREATE ROLE owners; CREATE ROLE deployer LOGIN REPLICATION IN ROLE owners; CREATE ROLE app LOGIN");
    outbox.sql("CREATE DATABASE shop OWNER owners");
    outbox.db = outbox.postgres.connect("shop");
    let app = outbox.postgres.url("app", "shop");
    let refused = |flags: &[&str]| {
        let exit = init(&app, flags);
        assert!(!exit.exits(4, &["deployer"]).stderr.contains("ALTER ROLE"), "{}", exit.stderr);
        exit.advice().env("OWNER_URL", &outbox.postgres.url("deployer", "shop"))
    };
    refused(&["--no-partitions"]);
    let table = Walpost::new(&["init", "--print-sql", "table"]).finish().succeeds().stdout.clone();
    outbox.sql(&format!("SET ROLE owners; {table} RESET ROLE"));
    refused(&[]).follow(&outbox.db).succeeds();
    refused(&["--app-role", "app"]).follow(&outbox.db).succeeds();
    run_as(&app, &outbox.with_topic("INSERT INTO outbox (topic) VALUES ($topic)")).unwrap();
    outbox.catch_up(&[]).succeeds();
    assert_eq!(outbox.values(), ["{}"]);

    // An application that runs its own migrations owns the table. Only --app-role tells what it is.
    outbox.sql("CREATE DATABASE own OWNER app");
    let app = outbox.postgres.url("app", "own");
    run_as(&app, &table).unwrap();
    let exit = init(&app, &["--slot", "own", "--app-role", "app"]);
    assert!(!exit.exits(4, &[]).stderr.contains("ALTER ROLE"), "{}", exit.stderr);
    exit.advice()
        .env("OWNER_URL", &outbox.postgres.url("postgres", "own"))
        .follow(&outbox.db)
        .succeeds();

    let same = outbox.init(&["--role", "app", "--app-role", "app"]);
    let advice = same.exits(2, &["the same role"]).advice();
    advice.env("RELAY_ROLE", "relay").follow(&outbox.db).succeeds();
    outbox.db = outbox.postgres.connect("own");
    outbox.db.url = outbox.postgres.url("relay", "own");
    assert_flows(&outbox, "outbox", &["--slot", "own"]);
}

#[test]
fn the_table_alone_fits_a_migration_on_any_postgres() {
    let printed = Walpost::new(&["init", "--print-sql=table", "--table", "Events"]).finish();
    let table = &printed.succeeds().stdout;
    assert!(table.lines().count() <= 16 && table.contains("PRIMARY KEY"), "{table}");
    let with_role = Walpost::new(&["init", "--print-sql=table", "--app-role", "app"]).finish();
    with_role.exits(2, &["no roles", "Next: walpost init --print-sql table\n"]);

    let postgres = Postgres::start("wal_level = minimal\nmax_wal_senders = 0");
    let db = postgres.connect("postgres");
    db.execute("CREATE ROLE app LOGIN");
    for database in ["development", "test"] {
        db.execute(&format!("CREATE DATABASE {database} OWNER app"));
        let migration =
            format!("BEGIN; {table} INSERT INTO events (topic) VALUES ('t') RETURNING id; COMMIT");
        run_as(&postgres.url("app", database), &migration).unwrap();
    }
}

#[test]
fn the_printed_script_keeps_the_outbox_of_a_role_named_walpost_out_of_that_schema() {
    let outbox = Outbox::bare();
    outbox.sql("CREATE ROLE walpost LOGIN SUPERUSER");
    // The first table has the name of one of walpost's own. The second is made when the schema exists.
    for name in ["actions", "second", "second"] {
        let flags = [
            "--print-sql",
            "--no-partitions",
            "--table",
            name,
            "--slot",
            name,
            "--publication",
            name,
        ];
        let script = outbox.init(&flags).stdout;
        let (objects, slot) = script.split_once("\nCOMMIT;").unwrap();
        for step in [&format!("{objects} COMMIT"), slot] {
            run_as(&outbox.postgres.url("walpost", "postgres"), step).unwrap();
        }
    }
    let tables = outbox.db.column("SELECT table_name FROM walpost.pipelines ORDER BY 1");
    assert_eq!(tables, ["public.actions", "public.second"]);
    assert!(!outbox.has_table("walpost.second"));
}
