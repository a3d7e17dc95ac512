//! A Postgres for one test, and connections to it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

use postgres::{Client, NoTls, SimpleQueryMessage};
use walpost::commands::demo::ScratchPostgres;

use crate::environment::{free_port, installed, succeeds};
use crate::wait::wait_until;

pub struct Postgres {
    pub server: ScratchPostgres,
    pub port: u16,
}

/// Copies a cluster that `initdb` has made once, because `initdb` would take much of a test's time. The first
/// server of each test is a copy of one template, the second of another, and so on. So the servers of one
/// test have different system ids, as separate clusters do.
fn new_cluster(bin: PathBuf, settings: &str) -> ScratchPostgres {
    static TEMPLATES: Mutex<BTreeMap<(PathBuf, usize), Arc<ScratchPostgres>>> =
        Mutex::new(BTreeMap::new());
    thread_local!(static MADE: Cell<usize> = const { Cell::new(0) });
    let key = (bin.clone(), MADE.replace(MADE.get() + 1));
    let create = || ScratchPostgres::create(Some(bin), "").unwrap().into();
    let template = Arc::clone(TEMPLATES.lock().unwrap().entry(key).or_insert_with(create));
    template.copy(settings).unwrap()
}

impl Postgres {
    pub fn start(settings: &str) -> Self {
        Self::create(installed("WALPOST_PG_BIN"), settings).started()
    }

    pub fn start_18(settings: &str) -> Self {
        Self::create(installed("WALPOST_TEST_PG18_BIN"), settings).started()
    }

    /// A copy of this server's files as they are now, which is not started.
    pub fn backup(&self, settings: &str, flags: &[&str]) -> Self {
        let copy = Self::create(self.server.bin.clone(), settings);
        let data = copy.server.dir.join("data");
        let own_settings = fs::read(data.join("postgresql.conf")).unwrap();
        fs::remove_dir_all(data).unwrap();
        let source = format!("host=127.0.0.1 port={} user=postgres dbname=postgres", self.port);
        let arguments = [&["-D", "data", "-d", &source, "-c", "fast", "--no-sync"], flags].concat();
        copy.server.run("pg_basebackup", &arguments).unwrap();
        copy.write("postgresql.conf", &own_settings);
        copy
    }

    /// Dumps `source` with `pg_dump`, and restores it into an existing database of this server.
    pub fn restore_dump(&self, source: &Database, database: &str) {
        self.server.run("pg_dump", &["-f", "dump.sql", &source.url]).unwrap();
        let url = self.url("postgres", database);
        self.server.run("psql", &["-v", "ON_ERROR_STOP=1", "-f", "dump.sql", &url]).unwrap();
    }

    /// Runs `pg_upgrade` from a server that is stopped, and starts this one.
    pub fn upgrade_from(&self, old: &Self) {
        let data = old.server.dir.join("data");
        let control = succeeds(old.program("pg_controldata").arg(&data));
        let lacks_checksums =
            |line: &str| line.contains("checksum version") && line.ends_with(" 0");
        if control.lines().any(lacks_checksums) {
            self.server.run("pg_checksums", &["--disable", "--no-sync", "-D", "data"]).unwrap();
        }
        let [bin, data] = [&old.server.bin, &data].map(|path| path.to_str().unwrap());
        self.server
            .run(
                "pg_upgrade",
                &["-b", bin, "-d", data, "-D", "data", "-U", "postgres", "--no-sync"],
            )
            .unwrap();
        self.server.start().unwrap();
    }

    /// Freezes every row, and restarts with `next` as the next transaction id. The server must have
    /// no slot, and autovacuum must be off.
    pub fn skip_to_transaction(&self, next: u64) {
        const IDS_IN_A_SEGMENT: u32 = 1 << 20;
        self.connect("postgres").execute("VACUUM FREEZE");
        self.stop("fast");
        let [epoch, xid] = [next >> 32, next & 0xffff_ffff].map(|number| number.to_string());
        self.server
            .run("pg_resetwal", &["-e", &epoch, "-x", &xid, "-u", &xid, "-D", "data"])
            .unwrap();
        self.write(&format!("pg_xact/{:04X}", next as u32 / IDS_IN_A_SEGMENT), &[0; 256 << 10]);
        self.server.start().unwrap();
    }

    pub fn promote(&self) {
        self.server.run("pg_ctl", &["promote", "-D", "data"]).unwrap();
    }

    pub fn create(bin: PathBuf, settings: &str) -> Self {
        let port = free_port();
        let settings =
            format!("listen_addresses = '127.0.0.1'\nport = {port}\nfsync = off\n{settings}");
        Self { server: new_cluster(bin, &settings), port }
    }

    pub fn started(self) -> Self {
        self.server.start().unwrap();
        self
    }

    /// `mode` is one of pg_ctl's: smart, fast, or immediate for a crash. It may take ten seconds.
    pub fn stop(&self, mode: &str) {
        self.server.run("pg_ctl", &["stop", "-D", "data", "-m", mode, "-t", "10"]).unwrap();
    }

    /// Writes a private file in the data directory.
    pub fn write(&self, name: &str, contents: &[u8]) {
        let path = self.server.dir.join("data").join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        self.server.give(&path).unwrap();
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.server.dir.join("log")).unwrap()).into()
    }

    /// Makes logins over TCP need a password, and gives the superuser's URL with it.
    pub fn require_password(&self) -> String {
        let db = self.connect("postgres");
        db.execute("ALTER ROLE postgres PASSWORD 'hunter2'");
        self.write(
            "pg_hba.conf",
            b"local all all trust\nhost all all 127.0.0.1/32 scram-sha-256\n",
        );
        db.execute("SELECT pg_reload_conf()");
        let without = self.url("postgres", "postgres");
        wait_until("a password is needed", || Client::connect(&without, NoTls).is_err());
        self.url("postgres:hunter2", "postgres")
    }

    pub fn url(&self, user: &str, database: &str) -> String {
        format!("postgres://{user}@127.0.0.1:{}/{database}", self.port)
    }

    /// Connects as the superuser through the Unix socket, which works even if a test breaks TCP
    /// logins.
    pub fn connect(&self, database: &str) -> Database {
        let mut config = Client::configure();
        config.host_path(&self.server.dir).port(self.port).user("postgres").dbname(database);
        Database {
            client: RefCell::new(config.connect(NoTls).unwrap()),
            url: self.url("postgres", database),
        }
    }

    /// One of Postgres's client programs, with none of the user's settings.
    pub fn program(&self, name: &str) -> Command {
        let mut command = Command::new(self.server.bin.join(name));
        command.env_clear().env("HOME", &self.server.dir);
        command
    }
}

pub struct Database {
    pub client: RefCell<Client>,
    pub url: String,
}

impl Database {
    #[track_caller]
    pub fn execute(&self, sql: &str) {
        self.column(sql);
    }

    /// The first column of each row; NULL is the empty string.
    #[track_caller]
    pub fn column(&self, sql: &str) -> Vec<String> {
        let messages = match self.client.borrow_mut().simple_query(sql) {
            Ok(messages) => messages,
            Err(error) => panic!("{sql}: {error:?}"),
        };
        let first = |message| match message {
            SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default().to_owned()),
            _ => None,
        };
        messages.into_iter().filter_map(first).collect()
    }

    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        self.column(sql).pop().expect("a row")
    }

    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        let sql = format!("SELECT {condition}");
        wait_until(condition, || self.column(&sql) == ["t"]);
    }

    /// Changes one of the server's settings. `value` is written as `SHOW` prints it.
    #[track_caller]
    pub fn set_and_reload(&self, name: &str, value: &str) {
        self.execute(&format!("ALTER SYSTEM SET {name} = '{value}'"));
        self.execute("SELECT pg_reload_conf()");
        self.wait_until(&format!("current_setting('{name}') = '{value}'"));
    }

    pub fn use_transaction_ids(&self, count: u32) {
        self.execute(&format!("DO $$ BEGIN FOR n IN 1..{count} LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"));
    }

    pub fn lsn(&self) -> String {
        self.value("SELECT pg_current_wal_lsn()")
    }

    pub fn has_confirmed(&self, lsn: &str) -> bool {
        self.value(&format!("SELECT confirmed_flush_lsn >= '{lsn}' {SLOT}")) == "t"
    }

    /// Waits until the slot has confirmed all the WAL written so far.
    #[track_caller]
    pub fn wait_for_slot(&self) {
        let lsn = self.lsn();
        wait_until("the slot has caught up", || self.has_confirmed(&lsn));
    }

    /// Waits until Postgres has received status updates from walpost for three more seconds.
    #[track_caller]
    pub fn wait_for_status_updates(&self) {
        let since = self.value("SELECT clock_timestamp()");
        self.wait_until(&format!(
            "bool_or(reply_time > '{since}'::timestamptz + '3s') FROM pg_stat_replication"
        ));
    }

    /// Checks that walpost does not confirm this position, although it has had the chance: Postgres
    /// has sent it the WAL up to there, and has since had status updates from it for three seconds.
    #[track_caller]
    pub fn assert_stays_unconfirmed(&self, lsn: &str) {
        self.wait_until(&format!("bool_or(sent_lsn >= '{lsn}') FROM pg_stat_replication"));
        self.wait_for_status_updates();
        assert!(!self.has_confirmed(lsn), "walpost has confirmed {lsn}");
    }

    #[track_caller]
    pub fn wait_for_inactive_slot(&self) {
        self.wait_until(&format!("NOT active {SLOT}"));
    }

    pub fn slots(&self) -> Vec<String> {
        self.column("SELECT slot_name FROM pg_replication_slots ORDER BY 1")
    }
}

const SLOT: &str = "FROM pg_replication_slots WHERE slot_name = 'walpost'";
