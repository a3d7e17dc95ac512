//! Postgres servers under real Patroni, with an etcd, all on loopback. The settings that matter to walpost
//! are read from docs/deployment.md.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use harness::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Patroni quotes the last two in `synchronous_standby_names`, and gives their slots other names.
const NAMES: [&str; 3] = ["db1", "db-2", "DB.3"];
const SLOTS: [&str; 3] = ["db1", "db_2", "db_3"];
const CALLBACK: &str = "/etc/patroni/drop-old-slot";
const WRAPPER: &str = "/etc/patroni/pg_ctl";

pub struct Cluster {
    pub members: Vec<Member>,
    _etcd: BackgroundProcess,
    _etcd_directory: TempDir,
}

pub struct Member {
    /// It is dropped before the server, which it would otherwise start again.
    patroni: Option<BackgroundProcess>,
    pub postgres: Postgres,
    pub name: &'static str,
    pub slot: &'static str,
    api_port: u16,
}

/// The block of code in docs/deployment.md that begins with this text.
fn documented(start: &str) -> String {
    let page = include_str!("../../../docs/deployment.md");
    let blocks = page.split("```").skip(1).step_by(2);
    let mut code = blocks.map(|block| block.split_once('\n').unwrap().1);
    code.find(|code| code.starts_with(start)).expect(start).into()
}

impl Cluster {
    /// The first member is the primary, and the second its synchronous standby. `has_failover_slots` adds the
    /// settings for Postgres 17 and later.
    pub fn start(size: usize, bin: &Path, has_failover_slots: bool) -> Self {
        let (directory, port) = (tempfile::tempdir().unwrap(), free_port());
        let [clients, peers] = [port, free_port()].map(|port| format!("http://127.0.0.1:{port}"));
        let etcd = BackgroundProcess::spawn(
            &directory.path().join("log"),
            &[
                installed("WALPOST_TEST_ETCD").display().to_string(),
                format!("--data-dir={}/data", directory.path().display()),
                format!("--listen-client-urls={clients}"),
                format!("--advertise-client-urls={clients}"),
                format!("--listen-peer-urls={peers}"),
                format!("--initial-advertise-peer-urls={peers}"),
                format!("--initial-cluster=default={peers}"),
            ],
        );
        wait_until("etcd is up", || {
            http(port, "GET", "/health").is_some_and(|(status, _)| status == 200)
        });
        let members = (0..size)
            .map(|index| Member::create(index, size, bin, port, has_failover_slots))
            .collect();
        let mut cluster = Self { members, _etcd: etcd, _etcd_directory: directory };
        cluster.members[0].start();
        cluster.members[0].wait_until_it_is("primary");
        cluster.members[1].start();
        cluster.members[1].wait_until_it_is("synchronous");
        for member in &mut cluster.members[2..] {
            member.start();
            member.wait_until_it_is("asynchronous");
        }
        cluster
    }

    pub fn url(&self) -> String {
        let hosts: Vec<_> = self
            .members
            .iter()
            .map(|member| format!("127.0.0.1:{}", member.postgres.port))
            .collect();
        format!("postgres://postgres@{}/postgres", hosts.join(","))
    }

    /// Patroni promotes only the standby that etcd has as synchronous. A member's own health check can be out of
    /// date just after a restart, whereas `/cluster` reads etcd.
    #[track_caller]
    pub fn wait_for_candidate(&self, index: usize) {
        let (candidate, name) = (&self.members[index], self.members[index].name);
        wait_until(&format!("{name} may be promoted"), || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            let cluster: Value =
                serde_json::from_str(&http(candidate.api_port, "GET", "/cluster").unwrap().1)
                    .unwrap();
            let is_candidate =
                |member: &Value| member["name"] == name && member["role"] == "sync_standby";
            cluster["members"].as_array().unwrap().iter().any(is_candidate)
        });
    }

    pub fn switch_over(&self, from: usize, to: usize) {
        let (leader, candidate) = (&self.members[from], &self.members[to]);
        leader.request(
            "POST",
            "/switchover",
            json!({"leader": leader.name, "candidate": candidate.name}),
        );
        candidate.wait_until_it_is("primary");
    }
}

impl Member {
    fn create(
        index: usize,
        size: usize,
        bin: &Path,
        etcd_port: u16,
        has_failover_slots: bool,
    ) -> Self {
        let postgres = Postgres::create(bin.into(), "");
        fs::remove_dir_all(postgres.server.dir.join("data")).unwrap();
        let member = Self {
            patroni: None,
            postgres,
            name: NAMES[index],
            slot: SLOTS[index],
            api_port: free_port(),
        };
        let [api, address] =
            [member.api_port, member.postgres.port].map(|port| format!("127.0.0.1:{port}"));
        let own = json!({
            "scope": "shop",
            "name": member.name,
            "watchdog": {"mode": "off"},
            "etcd3": {"hosts": format!("127.0.0.1:{etcd_port}")},
            "restapi": {"listen": api, "connect_address": api},
            "bootstrap": {
                "dcs": {"ttl": 20, "loop_wait": 1, "retry_timeout": 9},
                "initdb": ["no-sync", {"encoding": "UTF8"}, {"locale": "C"}],
            },
            "postgresql": {
                "listen": address,
                "connect_address": address,
                "bin_dir": bin,
                "data_dir": member.path("data"),
                "pgpass": member.path("pgpass"),
                "authentication": {"superuser": {"username": "postgres"}, "replication": {"username": "replicator"}},
                "pg_hba": ["local all all trust", "host all,replication all 127.0.0.1/32 trust"],
                "basebackup": ["no-sync", {"checkpoint": "fast"}],
                "parameters": {"unix_socket_directories": member.postgres.server.dir, "fsync": "off"},
            },
        });
        let callback = member.write_script("drop-old-slot", &documented("#!/bin/sh\nask"));
        let dynamic = documented("synchronous_mode:").replace('\n', "\n    ");
        let mut files = vec![
            own.to_string(),
            format!("bootstrap:\n  dcs:\n    {dynamic}"),
            documented("postgresql:\n  callbacks:").replace(CALLBACK, &callback),
        ];
        if has_failover_slots {
            let script = documented("#!/bin/sh\n# Patroni")
                .replace("/usr/lib/postgresql/18/bin", bin.to_str().unwrap());
            let wrapper = member.write_script("pg_ctl", &script);
            let others = [&SLOTS[..index], &SLOTS[index + 1..size]].concat().join(",");
            files.push(
                documented("postgresql:\n  parameters:")
                    .replace("db2,db3", &others)
                    .replace(WRAPPER, &wrapper),
            );
        }
        // Patroni merges the files of a directory.
        fs::create_dir(member.path("patroni")).unwrap();
        for (number, text) in files.iter().enumerate() {
            fs::write(member.path(&format!("patroni/{number}.yml")), text).unwrap();
        }
        member
    }

    /// Gives the script's path.
    fn write_script(&self, name: &str, text: &str) -> String {
        let path = self.path(name);
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        path.display().to_string()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.postgres.server.dir.join(name)
    }

    pub fn start(&mut self) {
        let Postgres { server, port } = &self.postgres;
        let mut command = Vec::new();
        if Uid::effective().is_root() {
            command.extend(
                ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
                    .map(String::from),
            );
        }
        command.extend([
            "env".into(),
            "--ignore-environment".into(),
            format!("--chdir={}", server.dir.display()),
            format!("PATH={}:/usr/bin:/bin", server.bin.display()),
            "PGHOST=127.0.0.1".into(),
            format!("PGPORT={port}"),
            "PGUSER=postgres".into(),
            installed("WALPOST_TEST_PATRONI").display().to_string(),
            "patroni".into(),
        ]);
        self.patroni = Some(BackgroundProcess::spawn(&self.path("log"), &command));
    }

    /// Ends Patroni and Postgres as a loss of power would.
    pub fn crash(&mut self) {
        self.patroni = None;
        self.postgres.stop("immediate");
    }

    /// Freezes the two processes of this primary that send WAL and slots to the standby. The connections stay open,
    /// as they do when a network fails, so Patroni keeps its synchronous standby. Only a crash ends this.
    #[track_caller]
    pub fn stop_sending_to(&self, standby: &Member) {
        let name = standby.name;
        let pids = self.connect().column(&format!(
            "SELECT pid FROM pg_stat_activity WHERE application_name = '{name}' ORDER BY backend_type = 'walsender'"
        ));
        assert_eq!(pids.len(), 2, "the connections of {name}");
        for pid in pids {
            kill(Pid::from_raw(pid.parse().unwrap()), Signal::SIGSTOP).unwrap();
        }
    }

    #[track_caller]
    pub fn request(&self, method: &str, path: &str, body: Value) {
        let (status, answer) =
            http_with_json(self.api_port, method, path, &body.to_string()).unwrap();
        assert_eq!(status, 200, "{method} {path}: {answer}");
    }

    /// `role` is one of the health checks of Patroni's REST API.
    #[track_caller]
    pub fn wait_until_it_is(&self, role: &str) {
        wait_until(&format!("{} is {role}", self.name), || {
            std::thread::sleep(std::time::Duration::from_millis(200));
            http(self.api_port, "GET", &format!("/{role}")).is_some_and(|(status, _)| status == 200)
        });
    }

    pub fn connect(&self) -> Database {
        self.postgres.connect("postgres")
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if std::thread::panicking() && self.path("log").exists() {
            eprintln!("{}'s log:\n{}", self.name, self.postgres.log());
        }
    }
}
