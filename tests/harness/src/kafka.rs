//! Apache Kafka in KRaft mode.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rdkafka::admin::{
    AdminClient, AdminOptions, AlterConfig, NewPartitions, NewTopic, ResourceSpecifier,
    TopicReplication,
};
use rdkafka::client::DefaultClientContext;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use crate::background::BackgroundProcess;
use crate::certificates::Authority;
use crate::environment::{free_port, installed, succeeds, unique};
use crate::reader::{Reader, Record};
use crate::wait::{TIMEOUT, wait_until};

/// Where exactly-once pipelines keep their checkpoints.
pub const CHECKPOINT_TOPIC: &str = "walpost.checkpoints";

/// The password of the SASL user `relay`, and of `newcomer` and `admin`, who can only use PLAIN.
pub const PASSWORD: &str = "kafka-hunter2";

/// SCRAM users who may do everything, like `admin`. They have no password until a test gives them one.
pub const SUPER_USERS: [&str; 4] = ["super-1", "super-2", "super-3", "super-4"];

struct Node {
    port: u16,
    secure_port: u16,
    /// The ports of the listeners that [`Kafka::start_with_logins`] adds.
    login_ports: Option<[u16; 2]>,
    process: Mutex<Option<BackgroundProcess>>,
}

pub struct Kafka {
    nodes: Vec<Node>,
    dir: PathBuf,
    /// A process that removes `dir` when the tests end. `Drop` cannot, because the shared cluster
    /// is never dropped.
    cleanup: Child,
}

impl Kafka {
    /// One broker for all the tests that do not break it.
    pub fn shared() -> &'static Self {
        static SHARED: OnceLock<Kafka> = OnceLock::new();
        SHARED.get_or_init(|| Self::start_with_logins(1, ""))
    }

    /// Each broker has a plain listener, and one with SASL over TLS on which ACLs apply. In `settings`,
    /// `$listeners` stands for those, and `create.topic.policy.class.name` may be `SegmentPolicy`.
    pub fn start(brokers: usize, settings: &str) -> Self {
        Self::launch(brokers, settings, false)
    }

    /// Also has the listeners of [`Self::reauthenticating_brokers`] and [`Self::certificate_broker`].
    pub fn start_with_logins(brokers: usize, settings: &str) -> Self {
        Self::launch(brokers, settings, true)
    }

    fn launch(brokers: usize, settings: &str, has_logins: bool) -> Self {
        let dir = tempfile::Builder::new().prefix("walpost-kafka-").tempdir().unwrap().keep();
        let mut cleanup = Command::new("sh");
        cleanup.args(["-c", r#"read -r _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }"#]).arg(&dir);
        let cleanup = cleanup
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let node = |_| Node {
            port: free_port(),
            secure_port: free_port(),
            login_ports: has_logins.then(|| [free_port(), free_port()]),
            process: Mutex::new(None),
        };
        let kafka = Self { nodes: (0..brokers).map(node).collect(), dir, cleanup };

        if settings.contains("SegmentPolicy") {
            let source = kafka.dir.join("SegmentPolicy.java");
            fs::write(&source, include_str!("SegmentPolicy.java")).unwrap();
            succeeds(Command::new("javac").args(["-proc:none", "-cp", &jars()]).arg(source));
        }
        let authority = Authority::new();
        authority.issue("broker", "broker", "IP:127.0.0.1", "rsa", "sha256");
        for file in ["root.crt", "root.key"] {
            fs::write(kafka.dir.join(file), authority.read(file)).unwrap();
        }
        fs::write(
            kafka.dir.join("broker.pem"),
            [authority.read("broker.key"), authority.read("broker.crt")].concat(),
        )
        .unwrap();
        let controllers: Vec<_> = (0..brokers).map(|_| free_port()).collect();
        std::thread::scope(|scope| {
            for index in 0..brokers {
                let (kafka, controllers) = (&kafka, &controllers);
                scope.spawn(move || {
                    kafka.format(index, controllers, settings);
                    kafka.start_broker(index);
                });
            }
        });
        kafka.wait_until_up();
        kafka
    }

    fn format(&self, index: usize, controllers: &[u16], settings: &str) {
        let Node { port, secure_port, login_ports, .. } = self.nodes[index];
        let voters: Vec<_> = controllers
            .iter()
            .enumerate()
            .map(|(id, port)| format!("{id}@127.0.0.1:{port}"))
            .collect();
        let (dir, voters, controller) = (self.dir.display(), voters.join(","), controllers[index]);
        let (replicas, in_sync) = (self.nodes.len(), self.nodes.len().min(2));
        let login = "org.apache.kafka.common.security";
        let listeners = format!(
            "PLAINTEXT://127.0.0.1:{port},SASL_SSL://127.0.0.1:{secure_port},CONTROLLER://127.0.0.1:{controller}"
        );
        let listeners =
            login_ports.into_iter().fold(listeners, |listeners, [reauth, certificate]| {
                format!("{listeners},REAUTH://127.0.0.1:{reauth},SSL://127.0.0.1:{certificate}")
            });
        let super_users = SUPER_USERS.join(";User:");
        let settings = settings.replace("$listeners", &listeners);
        let properties = format!(
            "node.id={index}
             process.roles=broker,controller
             log.dirs={dir}/data-{index}
             controller.quorum.voters={voters}
             controller.listener.names=CONTROLLER
             listeners={listeners}
             listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT,REAUTH:SASL_PLAINTEXT,SSL:SSL
             ssl.keystore.type=PEM
             ssl.keystore.location={dir}/broker.pem
             sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
             listener.name.sasl_ssl.plain.sasl.jaas.config={login}.plain.PlainLoginModule required user_relay=\"{PASSWORD}\" user_newcomer=\"{PASSWORD}\" user_admin=\"{PASSWORD}\";
             listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config={login}.scram.ScramLoginModule required;
             listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={login}.scram.ScramLoginModule required;
             listener.name.reauth.sasl.enabled.mechanisms=OAUTHBEARER,SCRAM-SHA-256
             listener.name.reauth.connections.max.reauth.ms=5000
             listener.name.reauth.oauthbearer.sasl.jaas.config={login}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"broker\";
             listener.name.reauth.scram-sha-256.sasl.jaas.config={login}.scram.ScramLoginModule required;
             listener.name.ssl.ssl.client.auth=required
             listener.name.ssl.ssl.truststore.type=PEM
             listener.name.ssl.ssl.truststore.location={dir}/root.crt
             authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
             super.users=User:ANONYMOUS;User:admin;User:CN=admin;User:{super_users}
             auto.create.topics.enable=false
             default.replication.factor={replicas}
             min.insync.replicas={in_sync}
             offsets.topic.replication.factor={replicas}
             offsets.topic.num.partitions=1
             transaction.state.log.replication.factor={replicas}
             transaction.state.log.min.isr={in_sync}
             transaction.state.log.num.partitions=1
             log.cleaner.backoff.ms=500
             log.cleaner.dedupe.buffer.size=4194304
             {settings}"
        );
        // The tool that formats the storage would look for the policy's class.
        let lines = properties.lines().filter(|line| !line.contains("SegmentPolicy"));
        fs::write(self.properties(index), lines.collect::<Vec<_>>().join("\n")).unwrap();
        let [sha256, sha512] =
            [256, 512].map(|bits| format!("SCRAM-SHA-{bits}=[name=relay,password={PASSWORD}]"));
        let arguments = [
            "format",
            "-t",
            "d2FscG9zdC10ZXN0cy0xMg",
            "-c",
            &self.properties(index),
            "-S",
            &sha256,
            "-S",
            &sha512,
        ];
        java("kafka.tools.StorageTool", &arguments, "");
        fs::write(self.properties(index), properties).unwrap();
    }

    fn properties(&self, index: usize) -> String {
        format!("{}/{index}.properties", self.dir.display())
    }

    /// Starts a broker that is not running, without waiting for it.
    pub fn start_broker(&self, index: usize) {
        let mut command = java_command("kafka.Kafka", &[&self.properties(index)]);
        let class_path = command.iter_mut().find(|argument| **argument == jars()).unwrap();
        *class_path += &format!(":{}", self.dir.display());
        let properties = fs::read_to_string(self.properties(index)).unwrap();
        if let Some((_, rest)) = properties.split_once("jwks.endpoint.url=") {
            let url = rest.lines().next().unwrap();
            command.insert(1, format!("-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={url}"));
        }
        // `./dev` sets this variable for the benchmarks, which need the broker at its usual speed.
        if std::env::var_os("WALPOST_TEST_WARM_JVM").is_some() {
            command.retain(|argument| ![NO_OPTIMIZING_COMPILER, SERIAL_GC].contains(&&**argument));
            command.splice(1..1, KAFKAS_OWN_OPTIONS.map(String::from));
        }
        let process = BackgroundProcess::spawn(&self.dir.join(format!("{index}.log")), &command);
        *self.nodes[index].process.lock().unwrap() = Some(process);
    }

    pub fn kill(&self, index: usize) {
        self.nodes[index].process.lock().unwrap().take();
    }

    /// Shuts a broker down cleanly.
    pub fn stop(&self, index: usize) {
        self.signal(index, Signal::SIGTERM);
        wait_until("the broker has stopped", || {
            fs::read_link(format!("/proc/{}/exe", self.pid(index))).is_err()
        });
        self.kill(index);
    }

    pub fn signal(&self, index: usize, signal: Signal) {
        crate::signal::send(self.pid(index), signal);
    }

    pub fn pid(&self, index: usize) -> Pid {
        self.nodes[index].process.lock().unwrap().as_ref().unwrap().pid
    }

    pub fn wait_until_up(&self) {
        let admin = self.admin();
        wait_until("Kafka is up", || {
            let metadata = admin.inner().fetch_metadata(None, Duration::from_secs(1));
            metadata.is_ok_and(|metadata| metadata.brokers().len() == self.nodes.len())
        });
    }

    pub fn brokers(&self) -> String {
        self.nodes
            .iter()
            .map(|node| format!("127.0.0.1:{}", node.port))
            .collect::<Vec<_>>()
            .join(",")
    }

    /// The listener with SASL over TLS, on which ACLs apply.
    pub fn secure_broker(&self) -> String {
        format!("127.0.0.1:{}", self.nodes[0].secure_port)
    }

    /// The listeners that take unsigned JWTs and SCRAM-SHA-256 without TLS, and ask for a new login
    /// every 5 seconds.
    pub fn reauthenticating_brokers(&self) -> String {
        let address = |node: &Node| format!("127.0.0.1:{}", node.login_ports.unwrap()[0]);
        self.nodes.iter().map(address).collect::<Vec<_>>().join(",")
    }

    /// The listener that needs a client certificate from [`Self::authority`]. The common name `admin`
    /// may do everything.
    pub fn certificate_broker(&self) -> String {
        format!("127.0.0.1:{}", self.nodes[0].login_ports.unwrap()[1])
    }

    pub fn authority(&self) -> Authority {
        Authority::copy_of(&self.dir)
    }

    pub fn root_certificate(&self) -> String {
        format!("{}/root.crt", self.dir.display())
    }

    /// Writes a file with which Kafka's own tools log in as `relay`, and gives its path.
    pub fn java_client_properties(&self) -> String {
        self.properties_of("relay")
    }

    /// The same for `admin`, who may do everything.
    pub fn admin_properties(&self) -> String {
        self.properties_of("admin")
    }

    fn properties_of(&self, user: &str) -> String {
        let module = "org.apache.kafka.common.security.plain.PlainLoginModule";
        let properties = format!(
            "security.protocol=SASL_SSL
             ssl.truststore.type=PEM
             ssl.truststore.location={}
             sasl.mechanism=PLAIN
             sasl.jaas.config={module} required username=\"{user}\" password=\"{PASSWORD}\";",
            self.root_certificate()
        );
        let path = format!("{}/{}.properties", self.dir.display(), unique(user));
        fs::write(&path, properties).unwrap();
        path
    }

    pub fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.brokers()).set("allow.auto.create.topics", "false");
        config.set("reconnect.backoff.max.ms", "200");
        config
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.client_config().create().unwrap()
    }

    pub fn topics(&self) -> Vec<String> {
        let metadata = self.admin().inner().fetch_metadata(None, TIMEOUT).unwrap();
        metadata
            .topics()
            .iter()
            .map(|topic| topic.name().into())
            .filter(|name: &String| !name.starts_with("__"))
            .collect()
    }

    pub fn create_topic(&self, partitions: i32, settings: &[(&str, &str)]) -> String {
        let name = unique("topic");
        self.create_topic_named(&name, partitions, settings);
        name
    }

    pub fn create_topic_named(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        self.create(NewTopic {
            config: settings.to_vec(),
            ..NewTopic::new(name, partitions, TopicReplication::Fixed(-1))
        });
    }

    pub fn create_topic_with_replicas(&self, replicas: i32, settings: &[(&str, &str)]) -> String {
        let name = unique("topic");
        let topic = NewTopic::new(&name, 1, TopicReplication::Fixed(replicas));
        self.create(NewTopic { config: settings.to_vec(), ..topic });
        name
    }

    /// Creates topics of one partition, whose names are the prefix and a number from 0.
    pub fn create_topics(&self, prefix: &str, count: usize) {
        let admin = self.admin();
        let names: Vec<_> = (0..count).map(|number| format!("{prefix}{number}")).collect();
        for names in names.chunks(250) {
            let new = names.iter().map(|name| NewTopic::new(name, 1, TopicReplication::Fixed(-1)));
            let created =
                block_on(admin.create_topics(&new.collect::<Vec<_>>(), &AdminOptions::new()));
            assert!(created.unwrap().iter().all(Result::is_ok));
            // A client remembers for some time that a topic was missing.
            wait_until("the topics have leaders", || {
                self.admin()
                    .inner()
                    .fetch_watermarks(&names[names.len() - 1], 0, Duration::from_secs(1))
                    .is_ok()
            });
        }
    }

    /// The number of replicas of the topic's first partition.
    pub fn replicas(&self, topic: &str) -> usize {
        let metadata = self.admin().inner().fetch_metadata(Some(topic), TIMEOUT).unwrap();
        metadata.topics()[0].partitions()[0].replicas().len()
    }

    /// Sets the limit of `SegmentPolicy`.
    pub fn set_least_segment_bytes(&self, bytes: u64) {
        fs::write(self.dir.join("least-segment-bytes"), bytes.to_string()).unwrap();
    }

    /// Limits how many bytes a second the clients with this id may write.
    pub fn set_quota(&self, client_id: &str, bytes: u32) {
        let (brokers, quota) = (self.brokers(), format!("producer_byte_rate={bytes}"));
        let arguments = [
            "--bootstrap-server",
            &brokers,
            "--alter",
            "--client",
            client_id,
            "--add-config",
            &quota,
        ];
        java("kafka.admin.ConfigCommand", &arguments, "");
    }

    /// Each broker holds the only replica of the partition with its number.
    pub fn create_unreplicated_topic(&self) -> String {
        let (name, brokers) = (unique("topic"), (0..self.nodes.len() as i32).collect::<Vec<_>>());
        let replicas: Vec<_> = brokers.chunks(1).collect();
        let topic =
            NewTopic::new(&name, brokers.len() as i32, TopicReplication::Variable(&replicas));
        self.create(topic.set("min.insync.replicas", "1"));
        name
    }

    fn create(&self, topic: NewTopic) {
        self.create_with(&self.admin(), topic);
    }

    fn create_with(&self, admin: &AdminClient<DefaultClientContext>, topic: NewTopic) {
        let (name, partitions) = (topic.name, topic.num_partitions);
        block_on(admin.create_topics([&topic], &AdminOptions::new())).unwrap().remove(0).unwrap();
        wait_until("the topic has leaders", || {
            (0..partitions).all(|p| {
                admin.inner().fetch_watermarks(name, p, Duration::from_millis(500)).is_ok()
            })
        });
    }

    pub fn delete_topic(&self, name: &str) {
        let admin = self.admin();
        block_on(admin.delete_topics(&[name], &AdminOptions::new())).unwrap().remove(0).unwrap();
    }

    /// Deletes the topic and creates it again, so that the broker has no producer state for it.
    pub fn recreate_topic(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        let (admin, options) = (self.admin(), AdminOptions::new());
        let topic = NewTopic {
            config: settings.to_vec(),
            ..NewTopic::new(name, partitions, TopicReplication::Fixed(-1))
        };
        block_on(admin.delete_topics(&[name], &options)).unwrap().remove(0).unwrap();
        self.create_with(&admin, topic);
    }

    pub fn add_partitions_up_to(&self, topic: &str, count: usize) {
        let (admin, change) = (self.admin(), NewPartitions::new(topic, count));
        block_on(admin.create_partitions([&change], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        // A client that has seen the old count keeps it, and does not ask the broker again.
        wait_until("the new partitions have leaders", || {
            self.admin()
                .inner()
                .fetch_watermarks(topic, count as i32 - 1, Duration::from_millis(500))
                .is_ok()
        });
    }

    /// Replaces all of a topic's own settings with this one.
    pub fn set_topic(&self, topic: &str, setting: &str, value: &str) {
        self.set_topic_settings(topic, &[(setting, value)]);
    }

    /// Replaces all of a topic's own settings with these.
    pub fn set_topic_settings(&self, topic: &str, settings: &[(&str, &str)]) {
        let change = AlterConfig {
            specifier: ResourceSpecifier::Topic(topic),
            entries: settings.iter().copied().collect(),
        };
        block_on(self.admin().alter_configs([&change], &AdminOptions::new()))
            .unwrap()
            .remove(0)
            .unwrap();
        wait_until("the settings apply", || {
            settings.iter().all(|&(setting, value)| self.topic_setting(topic, setting) == value)
        });
    }

    pub fn topic_setting(&self, topic: &str, setting: &str) -> String {
        let (admin, resource) = (self.admin(), ResourceSpecifier::Topic(topic));
        let found = block_on(admin.describe_configs([&resource], &AdminOptions::new()));
        found.unwrap().remove(0).unwrap().get(setting).unwrap().value.clone().unwrap()
    }

    /// Writes keys and values to partition 0.
    pub fn produce(&self, topic: &str, records: &[(&str, &str)]) {
        let producer: BaseProducer = self.client_config().create().unwrap();
        for (key, value) in records {
            producer.send(BaseRecord::to(topic).partition(0).key(*key).payload(*value)).unwrap();
        }
        producer.flush(TIMEOUT).unwrap();
    }

    /// Writes the records as they are, each to its partition.
    pub fn produce_records(&self, topic: &str, records: &[Record]) {
        let producer: BaseProducer =
            self.client_config().set("enable.idempotence", "true").create().unwrap();
        for record in records {
            let add = |all: OwnedHeaders, (key, value): &(String, Option<String>)| {
                all.insert(Header { key, value: value.as_ref() })
            };
            let message = BaseRecord {
                key: record.key.as_ref(),
                payload: record.value.as_ref(),
                ..BaseRecord::to(topic)
            };
            let message = message.partition(record.partition).timestamp(record.timestamp);
            producer
                .send(message.headers(record.headers.iter().fold(OwnedHeaders::new(), add)))
                .unwrap();
        }
        producer.flush(TIMEOUT).unwrap();
    }

    /// Leaves a transaction open on three partitions, as a leader that was killed may.
    pub fn open_transaction(&self, id: &str, topic: &str) -> BaseProducer {
        let producer: BaseProducer =
            self.client_config().set("transactional.id", id).create().unwrap();
        producer.init_transactions(TIMEOUT).and_then(|()| producer.begin_transaction()).unwrap();
        for partition in 0..3 {
            producer
                .send(BaseRecord::to(topic).partition(partition).key("open").payload(""))
                .unwrap();
        }
        producer.flush(TIMEOUT).unwrap();
        producer
    }

    /// Deletes the oldest records of a partition, as retention does.
    pub fn delete_records(&self, topic: &str, partition: i32, before: i64) {
        let mut offsets = TopicPartitionList::new();
        offsets.add_partition_offset(topic, partition, Offset::Offset(before)).unwrap();
        block_on(self.admin().delete_records(&offsets, &AdminOptions::new())).unwrap();
    }

    pub fn allow(&self, user: &str, operation: &str, topic: &str) {
        let user = format!("User:{user}");
        let acl = ["--add", "--allow-principal", &user, "--operation", operation, "--topic", topic];
        self.tool("AclCommand", &acl, "");
    }

    /// Runs the first `kafka-acls.sh` command in walpost's output as it is printed, as an administrator.
    #[track_caller]
    pub fn follow_acl_advice(&self, output: &str) {
        let arguments = output.lines().find_map(|line| line.split_once(": kafka-acls.sh "));
        let (_, arguments) = arguments.unwrap_or_else(|| panic!("no ACL is advised in {output}"));
        succeeds(
            Command::new("sh")
                .args(["-c", &format!("exec \"$@\" {arguments}"), "sh"])
                .args(java_command("org.apache.kafka.tools.AclCommand", &[]))
                .env("ADMIN_CONFIG", self.admin_properties()),
        );
    }

    /// Runs one of Kafka's own command-line tools, and returns its standard output.
    pub fn tool(&self, name: &str, arguments: &[&str], input: &str) -> String {
        let class = format!("org.apache.kafka.tools.{name}");
        java(&class, &[&["--bootstrap-server", &self.brokers()], arguments].concat(), input)
    }

    /// The end offset of the topic's first partition.
    pub fn end_offset(&self, topic: &str) -> i64 {
        self.admin().inner().fetch_watermarks(topic, 0, Duration::from_secs(30)).unwrap().1
    }

    pub fn reader(&self, topic: &str) -> Reader {
        Reader::new(self.client_config(), topic)
    }
}

impl Drop for Kafka {
    fn drop(&mut self) {
        self.nodes.clear();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.dir.join("0.log")).unwrap_or_default();
            eprintln!(
                "Kafka's log ends:\n{}",
                log.lines().rev().take(15).collect::<Vec<_>>().join("\n")
            );
        }
        self.cleanup.wait().unwrap();
    }
}

/// Leaves out the optimising compiler, which costs more than it gives in a short test.
const NO_OPTIMIZING_COMPILER: &str = "-XX:TieredStopAtLevel=1";
const SERIAL_GC: &str = "-XX:+UseSerialGC";
/// The heap and the collector that Kafka's start scripts choose. The serial collector's pauses would decide every p99.
const KAFKAS_OWN_OPTIONS: [&str; 4] =
    ["-Xms1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:InitiatingHeapOccupancyPercent=35"];

fn jars() -> String {
    format!("{}/*", installed("WALPOST_TEST_KAFKA").display())
}

pub(crate) fn java_command(class: &str, arguments: &[&str]) -> Vec<String> {
    let jars = jars();
    let quiet = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn";
    let java = [
        "java",
        "-Xmx1g",
        SERIAL_GC,
        "-XX:-UsePerfData",
        NO_OPTIMIZING_COMPILER,
        "-Dfile.encoding=UTF-8",
        quiet,
        "-cp",
        &jars,
        class,
    ];
    java.iter().chain(arguments).map(|argument| argument.to_string()).collect()
}

fn java(class: &str, arguments: &[&str], input: &str) -> String {
    let command = java_command(class, arguments);
    let mut java = Command::new(&command[0]);
    java.args(&command[1..]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut java = java.spawn().expect("java: ./dev test installs it");
    java.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = java.wait_with_output().unwrap();
    assert!(
        output.status.success(),
        "{class}: {}",
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat())
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(future)
}
