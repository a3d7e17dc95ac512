//! The properties that say where Postgres and Kafka are, and which slot is read.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::connector::{Connector, is_placeholder, shown_name, simple_name};
use crate::model::name::{Name, SlotName};

const ESCAPED_IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// Each is a property, and the variable of libpq that can stand in for it.
const URL_PARTS: [(&str, &str); 8] = [
    ("database.user", "PGUSER"),
    ("database.hostname", "PGHOST"),
    ("database.port", "PGPORT"),
    ("database.dbname", "PGDATABASE"),
    ("database.sslmode", "PGSSLMODE"),
    ("database.sslrootcert", "PGSSLROOTCERT"),
    ("database.sslcert", "PGSSLCERT"),
    ("database.sslkey", "PGSSLKEY"),
];
const OVERRIDE: &str = "producer.override.";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Slot {
    Debeziums,
    /// Debezium's slot cannot be used, so walpost needs one of its own.
    New,
    /// Debezium keeps its slot for other tables, so walpost needs one of its own.
    Second,
}

/// `stays` says that Debezium is still needed afterwards.
pub(super) fn translate_postgres(connector: &mut Connector, stays: bool) -> Slot {
    database_url(connector);
    if connector.take_unresolved("database.password").is_some() {
        let note = "a secret, so it is not printed; put it into a file, and set WALPOST_DATABASE_PASSWORD_FILE";
        connector.outcome.note("database.password", note);
    }
    let slot = Some(slot(connector)).filter(|_| !stays).unwrap_or(Slot::Second);
    for (property, flag, default) in
        [("slot.name", "slot", "debezium"), ("publication.name", "publication", "dbz_publication")]
    {
        let is_given = connector.get(property).is_some();
        let name = connector.take(property).or((!is_given).then(|| default.into()));
        let is_valid = |name: &str| match flag {
            "slot" => name.parse::<SlotName>().is_ok(),
            _ => name.parse::<Name>().is_ok(),
        };
        match name {
            _ if slot != Slot::Debeziums => {
                connector.outcome.note(property, "not carried over, since walpost makes its own")
            }
            Some(name) if is_valid(&name) => {
                connector.outcome.set(flag, name, &[property][..is_given.into()])
            }
            Some(_) => connector.outcome.refuse(property, "Postgres allows no such name"),
            None => {}
        }
    }
    slot
}

fn slot(connector: &mut Connector) -> Slot {
    let is_dropped = connector.take_word("slot.drop.on.stop");
    match is_dropped.as_deref() {
        Some("true") => connector.outcome.refuse(
            "slot.drop.on.stop",
            "Debezium drops its slot whenever it stops, so walpost needs a slot of its own",
        ),
        Some(_) => connector
            .outcome
            .note("slot.drop.on.stop", "not needed; walpost drops a slot only in teardown"),
        None => {}
    }
    let is_pgoutput = connector.take_word("plugin.name").is_some_and(|name| name == "pgoutput");
    match is_pgoutput {
        true => connector.outcome.note("plugin.name", "not needed; walpost always uses pgoutput"),
        false => connector.outcome.refuse(
            "plugin.name",
            "walpost reads only slots of pgoutput, and Debezium's default is decoderbufs, so walpost needs a slot of its own",
        ),
    }
    if is_pgoutput && is_dropped.as_deref() != Some("true") { Slot::Debeziums } else { Slot::New }
}

fn database_url(connector: &mut Connector) {
    let mut carried = Vec::new();
    let [user, host, port, database, options @ ..] = URL_PARTS.map(|(property, variable)| {
        let value = connector.take_unresolved(property)?;
        // People append the options of a JDBC URL, passwords among them, to a host or to a database.
        let has_options = value.contains(['?', '&', ';', '='])
            || (property == "database.hostname" && value.contains(['@', '/']))
            || (property == "database.port" && value.parse::<u16>().is_err());
        if has_options || is_placeholder(&value, false) {
            connector.outcome.note(
                property,
                &format!("not carried over, since it is no plain value; set {variable}"),
            );
            return None;
        }
        carried.push(property);
        Some((property, utf8_percent_encode(&value, ESCAPED_IN_URL).to_string()))
    });
    let part = |before: &str, part: Option<(_, String)>, after: &str| {
        part.map(|(_, text)| format!("{before}{text}{after}")).unwrap_or_default()
    };
    let options = options.into_iter().flatten();
    let options: Vec<_> =
        options.map(|(name, value)| format!("{}={value}", &name["database.".len()..])).collect();
    let query = if options.is_empty() { String::new() } else { format!("?{}", options.join("&")) };
    let server =
        [part("", user, "@"), part("", host, ""), part(":", port, ""), part("/", database, "")];
    if !carried.is_empty() {
        connector.outcome.set(
            "database-url",
            format!("postgres://{}{query}", server.concat()),
            &carried,
        );
    }
}

pub(super) fn translate_kafka(connector: &mut Connector) {
    let of_worker =
        connector.worker.iter().flatten().filter(|(name, _)| !name.starts_with(OVERRIDE));
    let of_worker = of_worker.filter_map(|(name, value)| {
        let setting =
            name.strip_prefix("producer.").or((name == "bootstrap.servers").then_some(name))?;
        Some((setting.to_owned(), (format!("the worker's {}", shown_name(name)), value.clone())))
    });
    let mut settings: BTreeMap<_, _> = of_worker.collect();
    for (name, value) in connector.take_prefixed(OVERRIDE) {
        settings.insert(name[OVERRIDE.len()..].into(), (shown_name(&name).into(), value));
    }
    for (setting, (property, value)) in settings {
        producer_setting(connector, &setting, &property, &value);
    }
    exactly_once(connector);
}

fn producer_setting(
    Connector { outcome, .. }: &mut Connector,
    setting: &str,
    property: &str,
    value: &str,
) {
    let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:,/[] ".contains(c));
    let is_login = ["sasl.", "ssl.", "security."].iter().any(|prefix| setting.starts_with(prefix));
    match setting {
        "bootstrap.servers" if is_plain => outcome.set("brokers", value.replace(' ', ""), &[property]),
        "bootstrap.servers" => outcome.note(property, "not carried over, since it is no plain value; set WALPOST_BROKERS"),
        "compression.type" if is_plain => outcome.set("kafka-property", format!("{setting}={value}"), &[property]),
        "max.request.size" if value.parse::<u32>().is_ok() => {
            outcome.note(property, "not needed; walpost sends records of up to 100 MB if their topic takes them")
        }
        "partitioner.class" if value.is_empty() || simple_name(value) == "DefaultPartitioner" => {
            outcome.note(property, "not needed; walpost hashes keys as Java's client does")
        }
        "partitioner.class" => outcome.refuse(property, "keys would move to other partitions; see --partitioner and --partition-column"),
        "partitioner.ignore.keys" if value.eq_ignore_ascii_case("true") => {
            outcome.refuse(property, "walpost always keeps a key in one partition")
        }
        "interceptor.classes" => outcome.note(property, "not carried over, since walpost runs no Java; check whether an interceptor adds headers"),
        _ if is_login => outcome.note(
            property,
            "not printed, since it may be a secret; put Kafka's login into a client.properties, and set WALPOST_KAFKA_CONFIG",
        ),
        _ => outcome.note(property, "not needed; walpost tunes its own producer, and WALPOST_KAFKA_PROPERTY can change that"),
    }
}

/// A worker that has it enabled uses transactions for every source connector.
fn exactly_once(connector: &mut Connector) {
    const OWN: &str = "exactly.once.support";
    let is_enabled = connector
        .of_worker("exactly.once.source.support")
        .is_some_and(|it| it.eq_ignore_ascii_case("enabled"));
    match connector.take_word(OWN).as_deref() {
        Some("required") => connector.outcome.set("delivery", "exactly-once", &[OWN]),
        Some(_) if is_enabled => connector.outcome.set("delivery", "exactly-once", &[OWN]),
        None if is_enabled => connector.outcome.set(
            "delivery",
            "exactly-once",
            &["the worker's exactly.once.source.support"],
        ),
        Some(_) => connector
            .outcome
            .note(OWN, "not carried over; set WALPOST_DELIVERY=exactly-once if you want that"),
        None => {}
    }
}
