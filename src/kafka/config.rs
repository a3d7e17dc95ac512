//! The producer's properties: walpost's defaults, the user's, and those that the promises fix.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::config::{NativeClientConfig, RDKafkaLogLevel};
use rdkafka::error::KafkaError;
use rdkafka::producer::BaseProducer;

use super::batcher::{Amount, Limits};
use crate::model::error::{Error, Result};
use crate::model::text_file;

const DEFAULTS: &[(&str, &str)] = &[
    ("client.id", "walpost"),
    ("batch.size", "1000000"),
    ("batch.num.messages", "10000"),
    // The topic's own limit decides. This one stays under a broker's limit for a request, past
    // which it hangs up and gives no reason.
    ("message.max.bytes", "100000000"),
    // --max-buffer is the bound.
    ("queue.buffering.max.messages", "0"),
    ("queue.buffering.max.kbytes", "2147483647"),
    ("socket.keepalive.enable", "true"),
    ("socket.nagle.disable", "true"),
    ("reconnect.backoff.max.ms", "2000"),
    ("enable.metrics.push", "false"),
];

/// A property, the values that keep the promises (the first is set), and what another would do.
const FIXED: &[(&str, &[&str], &str)] = &[
    ("acks", &["all", "-1"], "an event could be confirmed and then lost with its broker"),
    ("enable.idempotence", TRUE, "a retry could reorder events"),
    ("enable.gapless.guarantee", TRUE, "later events could overtake a refused one"),
    ("message.timeout.ms", &["0"], "later events could overtake one that timed out"),
    ("retries", &["2147483647"], "later events could overtake one that was given up"),
    (
        "partitioner",
        &["murmur2_random", "murmur2"],
        "walpost places the keys itself, as --partitioner says",
    ),
    ("queuing.strategy", &["fifo"], "events would be reordered"),
    ("delivery.report.only.error", &["false", "f", "0"], "no event would ever be acknowledged"),
    ("api.version.request", TRUE, "the producer could not be idempotent"),
    ("transactional.id", &[], "--delivery exactly-once derives it from the pipeline"),
    ("test.mock.num.brokers", &[], "events would go to a mock and be lost"),
];
const TRUE: &[&str] = &["true", "t", "1"];

/// How long a backlog's records gather, unless the user says. Others are hurried, and do not wait at all.
const LINGER: Duration = Duration::from_millis(8);
const LINGER_STEP: Duration = Duration::from_micros(300);

/// walpost forms the batches, and applies the user's values of these properties itself. librdkafka gets
/// values with which it neither delays a batch nor cuts one in two.
const WHOLE_BATCHES: &[(&str, &str)] = &[
    ("linger.ms", "0"),
    ("batch.size", "2147483647"),
    ("batch.num.messages", "1000000"),
    ("message.max.bytes", "1000000000"),
    ("queue.buffering.max.messages", "0"),
    ("queue.buffering.max.kbytes", "2147483647"),
];
/// Well below the `message.max.bytes` above, which also bounds a request.
const MAX_BATCH_BYTES: usize = 500_000_000;

const READER: &[(&str, &str)] = &[
    ("isolation.level", "read_committed"),
    ("allow.auto.create.topics", "false"),
    ("auto.offset.reset", "earliest"),
    ("enable.auto.commit", "false"),
    ("enable.partition.eof", "false"),
    ("fetch.wait.max.ms", "10"),
    ("fetch.error.backoff.ms", "50"),
    ("fetch.queue.backoff.ms", "10"),
    ("queued.max.messages.kbytes", "4096"),
];

/// librdkafka's other names. With one name for each property, the last value given wins.
const ALIASES: &[(&str, &str)] = &[
    ("request.required.acks", "acks"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("message.send.max.retries", "retries"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("queue.buffering.max.ms", "linger.ms"),
    ("compression.codec", "compression.type"),
    ("sasl.mechanisms", "sasl.mechanism"),
    ("max.in.flight.requests.per.connection", "max.in.flight"),
];

/// walpost reads these too. They are kept as librdkafka has read them, which also takes `0x400` and `5000ms`.
const NUMBERS: &[&str] = &[
    "batch.num.messages",
    "batch.size",
    "linger.ms",
    "message.max.bytes",
    "queue.buffering.max.kbytes",
    "queue.buffering.max.messages",
    "socket.timeout.ms",
    "transaction.timeout.ms",
];

/// Not `Debug`: it holds passwords.
#[derive(Clone)]
pub struct KafkaConfig(BTreeMap<String, String>);

impl KafkaConfig {
    /// `-X` wins over the file, and `--brokers` over both.
    pub fn new(brokers: Option<&str>, file: Option<&Path>, properties: &[String]) -> Result<Self> {
        let fixed = FIXED.iter().filter_map(|(name, values, _)| Some((*name, *values.first()?)));
        let defaults = DEFAULTS.iter().copied().chain(fixed);
        let mut config = Self(defaults.map(|(name, value)| (name.into(), value.into())).collect());
        if let Some(path) = file {
            for (number, line) in text_file::settings(&text_file::read(path)?) {
                config
                    .set(line)
                    .map_err(|e| e.note(format!("See {}, line {number}.", path.display())))?;
            }
        }
        for property in properties.iter().filter(|property| !property.trim().is_empty()) {
            config.set(property)?;
        }
        if let Some(brokers) = brokers {
            config.set(&format!("bootstrap.servers={brokers}"))?;
        }
        let timeout = config.transaction_timeout().as_millis().min(30_000);
        config.0.entry("socket.timeout.ms".into()).or_insert(timeout.to_string());
        config.check()?;
        Ok(config)
    }

    fn set(&mut self, property: &str) -> Result<()> {
        // Anything that does not look like a name may be part of a secret, and is not repeated.
        let is_name =
            |name: &str| name.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_'));
        let (typed, value) = (property.split_once('='))
            .map(|(name, value)| (name.trim(), value.trim()))
            .filter(|(name, _)| is_name(name))
            .ok_or_else(|| {
                Error::usage("a Kafka property is not written as name=value")
                    .next("write each on one line, in lower case, as in security.protocol=SASL_SSL")
            })?;
        // librdkafka takes a topic's properties with this prefix too.
        let bare = typed.strip_prefix("topic.").unwrap_or(typed);
        let name = ALIASES.iter().find(|(alias, _)| *alias == bare).map(|(_, name)| *name);
        let refuse = |harm| {
            Error::usage(format!("the Kafka property {typed} cannot be changed: {harm}"))
                .next(format!("remove {typed}"))
        };
        match FIXED.iter().find(|(fixed, ..)| *fixed == name.unwrap_or(bare)) {
            Some((_, safe, _)) if safe.iter().any(|safe| safe.eq_ignore_ascii_case(value)) => {}
            Some((.., harm)) => return Err(refuse(*harm)),
            None if name.unwrap_or(bare) == "max.in.flight"
                && value.parse().is_ok_and(|n: u32| n > 5) =>
            {
                return Err(refuse("above 5, a retry could reorder events"));
            }
            // A topic that inherits the codec has no setting of its own.
            None if typed.starts_with("topic.compression.")
                && value.eq_ignore_ascii_case("inherit") => {}
            None => {
                let read = parse_property(typed, value).map_err(invalid_properties)?;
                // In topic.metadata.refresh.interval.ms the prefix is part of the name.
                let is_prefixed = bare != typed && parse_property(bare, value).is_ok();
                let name = name.or(is_prefixed.then_some(bare)).unwrap_or(typed);
                let value = match NUMBERS.contains(&name) {
                    true => read.get(typed).map_err(invalid_properties)?,
                    false => value.into(),
                };
                self.0.insert(name.into(), value);
            }
        }
        Ok(())
    }

    /// Makes a producer that knows no broker: it reads the certificates and connects to nothing.
    fn check(&self) -> Result<()> {
        if self.brokers().split(',').all(|broker| broker.trim().is_empty()) {
            return Err(Error::usage("no Kafka brokers are given").next("add --brokers HOST:PORT"));
        }
        if self.brokers().contains('@') {
            return Err(Error::usage("a broker's address cannot hold a login")
                .next("give it with -X sasl.username=NAME and -X sasl.password=PASSWORD"));
        }
        if let Some(broker) = self.brokers().split(',').map(str::trim).find(|b| !is_address(b)) {
            return Err(Error::usage(format!("{broker:?} is not a broker's address"))
                .next("write HOST:PORT, and choose TLS with -X security.protocol"));
        }
        let get =
            |name| self.0.get(name).map(|value| value.to_ascii_lowercase()).unwrap_or_default();
        if get("security.protocol").starts_with("sasl") && get("sasl.mechanism").is_empty() {
            return Err(Error::usage("security.protocol asks for SASL, and no mechanism is given")
                .next("add -X sasl.mechanism=PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512"));
        }
        let mut config = self.client_config_with(&[]);
        config
            .remove("bootstrap.servers")
            .create::<BaseProducer>()
            .map(drop)
            .map_err(invalid_properties)
    }

    pub fn brokers(&self) -> &str {
        self.0.get("bootstrap.servers").map_or("", String::as_str)
    }

    pub fn batch_bytes(&self) -> usize {
        self.number("batch.size").unwrap_or(1_000_000)
    }

    pub(super) fn max_record_bytes(&self) -> usize {
        self.number("message.max.bytes").unwrap_or(usize::MAX)
    }

    /// `batch_bytes` is [`Self::batch_bytes`], or less where a topic needs that.
    pub(super) fn batch_limits(&self, batch_bytes: usize) -> Limits {
        let limit = |name| self.number(name).filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        Limits {
            batch: Amount {
                records: limit("batch.num.messages"),
                bytes: batch_bytes.min(self.max_record_bytes()).min(MAX_BATCH_BYTES),
            },
            queue: Amount {
                records: limit("queue.buffering.max.messages"),
                bytes: limit("queue.buffering.max.kbytes").saturating_mul(1024),
            },
            linger: self.user_linger().unwrap_or(LINGER),
            linger_step: self.user_linger().map_or(LINGER_STEP, |_| Duration::ZERO),
        }
    }

    pub(super) fn user_linger(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.number::<f64>("linger.ms")? / 1e3).ok()
    }

    pub fn compresses(&self) -> bool {
        self.0.get("compression.type").is_some_and(|codec| !codec.eq_ignore_ascii_case("none"))
    }

    /// How long Kafka may leave a record or a commit unanswered.
    pub fn patience(&self) -> Duration {
        let millis = |name| self.number::<f64>(name).unwrap_or_default() as u64;
        Duration::from_millis(millis("socket.timeout.ms").max(1_000) + millis("linger.ms"))
    }

    pub fn transaction_timeout(&self) -> Duration {
        Duration::from_millis(self.number("transaction.timeout.ms").unwrap_or(60_000))
    }

    fn number<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.0.get(name)?.parse().ok()
    }

    pub(super) fn reader_config(&self) -> ClientConfig {
        self.client_config_with(READER)
    }

    pub(super) fn producer_config(&self) -> ClientConfig {
        self.client_config_with(WHOLE_BATCHES)
    }

    fn client_config_with(&self, overrides: &[(&str, &str)]) -> ClientConfig {
        let mut config: ClientConfig = self.0.clone().into_iter().collect();
        for (name, value) in overrides {
            config.set(*name, *value);
        }
        config.set_log_level(RDKafkaLogLevel::Debug);
        config
    }
}

fn parse_property(name: &str, value: &str) -> Result<NativeClientConfig, KafkaError> {
    ClientConfig::new().set(name, value).create_native_config()
}

/// librdkafka would take the digits that a mistyped port begins with, and dial whatever they give.
fn is_address(broker: &str) -> bool {
    let (scheme, address) = broker.split_once("://").unwrap_or(("plaintext", broker));
    let is_known =
        ["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"].contains(&&*scheme.to_ascii_lowercase());
    let port = address.rsplit_once(':').map(|(_, port)| port).filter(|port| !port.ends_with(']'));
    is_known && port.is_none_or(|port| port.parse::<std::num::NonZeroU16>().is_ok())
}

/// The crate's own text for a bad property ends with its value, which may be a secret.
pub(super) fn invalid_properties(error: KafkaError) -> Error {
    let reason = match error {
        KafkaError::ClientConfig(_, reason, ..) | KafkaError::ClientCreation(reason) => reason,
        other => other.to_string(),
    };
    Error::usage(format!("the Kafka properties cannot be used: {reason}"))
        .next("correct -X or --kafka-config; they take librdkafka's properties, as kcat does")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(properties: &[&str]) -> Result<KafkaConfig> {
        let properties: Vec<_> = properties.iter().map(|p| p.to_string()).collect();
        KafkaConfig::new(Some("127.0.0.1:1"), None, &properties)
    }

    #[test]
    fn a_property_that_breaks_a_promise_is_refused_under_each_of_its_names() {
        for property in [
            "acks=1",
            "request.required.acks=0",
            "topic.acks=1",
            "topic.request.required.acks=1",
            "enable.idempotence=false",
            "enable.gapless.guarantee=false",
            "delivery.timeout.ms=5000",
            "topic.message.timeout.ms=1",
            "message.send.max.retries=3",
            "partitioner=consistent",
            "queuing.strategy=lifo",
            "delivery.report.only.error=true",
            "max.in.flight.requests.per.connection=6",
            "transactional.id=x",
            "test.mock.num.brokers=1",
        ] {
            let name = property.split('=').next().unwrap();
            let error = with(&[property]).err().expect(property);
            assert!(error.cause.contains(&format!("{name} cannot be changed")), "{error}");
        }
        assert!(
            with(&["acks=ALL", "acks=-1", "enable.idempotence=true", "max.in.flight=1"]).is_ok()
        );
    }

    #[test]
    fn walpost_reads_each_spelling_of_a_property_as_librdkafka_does() {
        let compresses = |properties: &[&str]| with(properties).unwrap().compresses();
        assert!(compresses(&["topic.compression.type=ZSTD"]));
        assert!(compresses(&["compression.codec=lz4", "topic.compression.type=inherit"]));
        assert!(!compresses(&["compression.type=zstd", "topic.compression.codec=None"]));
        let config = with(&[
            "batch.size=0x400",
            "transaction.timeout.ms=5000ms",
            "queue.buffering.max.ms=0.5",
        ])
        .unwrap();
        assert_eq!((config.batch_bytes(), config.transaction_timeout().as_secs()), (1_024, 5));
        assert_eq!(config.user_linger(), Some(Duration::from_micros(500)));
        let config =
            with(&["topic.metadata.refresh.interval.ms=9000", "topic.request.timeout.ms=7"])
                .unwrap();
        assert_eq!(
            (&*config.0["topic.metadata.refresh.interval.ms"], &*config.0["request.timeout.ms"]),
            ("9000", "7")
        );
    }

    #[test]
    fn a_mistyped_address_is_refused_and_not_dialled() {
        for good in ["a", "a:1", "SSL://a:9093", "[::1]", "[::1]:9092"] {
            assert!(is_address(good), "{good}");
        }
        for bad in ["http://a:9092", "a:9092x", "a:96410", "a:", "a:1,b:0"] {
            let error = KafkaConfig::new(Some(bad), None, &[]).err().expect(bad);
            assert!(error.cause.contains("is not a broker's address"), "{error}");
        }
        let error = with(&["security.protocol=SASL_SSL"]).err().unwrap();
        assert!(error.to_string().contains("-X sasl.mechanism="), "{error}");
    }

    #[test]
    fn a_file_reads_as_people_save_it_and_flags_win() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "\u{feff}# note\r\n\r\n metadata.broker.list = a:1 \r\nlinger.ms=3\r\nsasl.password=a=b#c\r\n";
        std::fs::write(&file, text).unwrap();
        let config =
            KafkaConfig::new(None, Some(file.path()), &["queue.buffering.max.ms=7".into()])
                .unwrap();
        assert_eq!(config.brokers(), "a:1");
        assert_eq!((&*config.0["linger.ms"], &*config.0["sasl.password"]), ("7", "a=b#c"));
    }

    #[test]
    fn a_mistyped_property_is_refused_without_its_value() {
        for property in [
            "sasl.pasword=hunter2",
            "sasl.password hunter2",
            "sasl.password:hunter2=",
            "sasl.jaas.config=hunter2",
        ] {
            let error = with(&[property]).err().expect(property).to_string();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
