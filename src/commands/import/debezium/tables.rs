//! Turns Debezium's regular expressions for tables and for messages into `--table` and `--messages`.

use std::sync::LazyLock;

use regex::Regex;

use super::connector::{Connector, is_placeholder};
use super::transforms::Transforms;
use crate::model::name::MessagePrefix;
use crate::model::table_pattern::TablePattern;

const MOST_TABLES: usize = 1_000;
/// The ways in which people write "any text" in such an expression.
static ANY_TEXT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\.|\\w|\[\^\\?\.\])[*+]").expect("it is valid"));

#[derive(Default)]
pub(super) struct Tables {
    pub is_a_set: bool,
    /// Debezium also sends the change events of tables that are no outboxes.
    pub has_others: bool,
}

/// What Debezium does with a table that it is told to read.
enum Use {
    Outbox,
    /// It is left out, for this reason.
    None(&'static str),
    ChangeEvents,
    /// It may be an outbox. This says why that is not known.
    Unknown(&'static str),
}

pub(super) fn translate(connector: &mut Connector, transforms: &Transforms) -> Tables {
    if transforms.message_decoder.is_some() {
        messages(connector);
    }
    // Debezium 1 also took the older name.
    let property = ["table.include.list", "table.whitelist"]
        .into_iter()
        .find(|it| connector.get(it).is_some());
    let Some(property) = property else {
        match transforms.message_decoder {
            Some(_) => connector.outcome.note("table.include.list", "absent, so walpost reads only messages"),
            None => connector.outcome.refuse(
                "table.include.list",
                "it is absent, so Debezium reads every table of the publication; name the outbox in WALPOST_TABLE",
            ),
        }
        return Tables::default();
    };
    let (mut patterns, mut has_others, known_faults) =
        (Vec::new(), false, connector.outcome.unsupported().len());
    for (name, pattern) in listed_tables(connector, property) {
        let (table_use, outcome) = (use_of(connector, transforms, &name), &mut connector.outcome);
        match table_use {
            Use::Outbox => {}
            Use::Unknown(why) => outcome.refuse(
                property,
                &format!("{why}, so check that {name:?} names only outboxes that Debezium reads"),
            ),
            Use::None(why) => outcome.note(property, &format!("{name:?} is left out, since {why}")),
            Use::ChangeEvents => {
                has_others = true;
                outcome.refuse(property, &format!("the router does not apply to {name:?}, so keep Debezium for that table's change events"));
            }
        }
        if let Use::Outbox | Use::Unknown(_) = table_use {
            outcome.set("table", pattern.to_string(), &[property]);
            if name.contains(|c: char| c.is_ascii_uppercase()) {
                let note = "Debezium ignores the case of a table's name, and walpost does not; correct WALPOST_TABLE if Postgres has the name in lower case";
                outcome.note(property, note);
            }
            patterns.push(pattern);
        }
    }
    let has_source = !patterns.is_empty() || transforms.message_decoder.is_some();
    if !has_source && connector.outcome.unsupported().len() == known_faults {
        connector.outcome.refuse(property, "it names no outbox; set WALPOST_TABLE");
    }
    Tables {
        is_a_set: patterns.len() > 1 || patterns.iter().any(|it| it.exact().is_none()),
        has_others,
    }
}

fn listed_tables(connector: &mut Connector, property: &str) -> Vec<(String, TablePattern)> {
    let mut tables = Vec::new();
    for expression in connector.take_list(property) {
        match alternatives(&expression).and_then(|all| all.iter().map(|it| table_name(it)).collect()) {
            Some::<Vec<_>>(names) => tables.extend(names),
            None => connector.outcome.refuse(
                property,
                &format!("{expression:?} cannot be written as SCHEMA.TABLE with * for any text; add its tables to WALPOST_TABLE"),
            ),
        }
    }
    tables
}

/// `name` has `*` for any text.
fn use_of(connector: &Connector, transforms: &Transforms, name: &str) -> Use {
    let (schema, table) = name.split_once('.').unwrap_or_default();
    if connector.get("signal.data.collection").is_some_and(|it| it.eq_ignore_ascii_case(name)) {
        return Use::None("it holds Debezium's signals");
    }
    for (property, includes) in [("schema.include.list", true), ("schema.exclude.list", false)] {
        let Some(list) = connector.get(property) else { continue };
        let any_of = list.split(',').map(str::trim).collect::<Vec<_>>().join("|");
        match Regex::new(&format!("(?i)^(?:{any_of})$")).ok().filter(|_| !schema.contains('*')) {
            Some(list) if list.is_match(schema) == includes => {}
            Some(_) => return Use::None("its schema is not read"),
            None => {
                return Use::Unknown(
                    "a list of schemas narrows it in a way that walpost cannot follow",
                );
            }
        }
    }
    let query = connector.get("heartbeat.action.query").unwrap_or_default();
    let is_in_heartbeat = query
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .any(|it| it.eq_ignore_ascii_case(table));
    // A heartbeat may also be written into the outbox itself.
    let heartbeats = Use::None("it holds Debezium's heartbeats");
    if is_in_heartbeat && table.to_lowercase().contains("heartbeat") {
        return heartbeats;
    }
    let Some(predicate) = &transforms.routed_topics else { return Use::Outbox };
    let prefix =
        connector.get("topic.prefix").or(connector.get("database.server.name")).unwrap_or_default();
    let topic = [prefix, schema, table].join(connector.get("topic.delimiter").unwrap_or("."));
    let may_leave_out = table.contains('*') || (predicate.is_negated && schema.contains('*'));
    match predicate.admits(&topic.replace('*', "1")) {
        true if !may_leave_out => Use::Outbox,
        _ if name.contains('*') => {
            Use::Unknown("the router's predicate may leave out some of its tables")
        }
        _ if is_placeholder(&topic, false) => Use::Unknown(
            "the router's predicate depends on a topic.prefix that is filled in elsewhere",
        ),
        _ if is_in_heartbeat => heartbeats,
        _ => Use::ChangeEvents,
    }
}

/// Expands groups such as `(a|b)`. It gives `None` if there would be too many.
fn alternatives(expression: &str) -> Option<Vec<String>> {
    let (mut done, mut open) = (Vec::new(), vec![format!("({expression})")]);
    for _ in 0..MOST_TABLES * 4 {
        let Some(text) = open.pop() else { return Some(done) };
        let Some((before, after)) = text.split_once(')') else {
            done.push(text);
            continue;
        };
        let (before, inside) =
            before.rsplit_once('(').filter(|_| !after.starts_with(['*', '+', '?']))?;
        let choices = inside.strip_prefix("?:").unwrap_or(inside).rsplit('|');
        open.extend(choices.map(|choice| format!("{before}{choice}{after}")).take(MOST_TABLES));
        if open.len() > MOST_TABLES || text.len() > 4_096 {
            break;
        }
    }
    None
}

/// Gives the name with `*` for any text, and the same as a pattern.
fn table_name(expression: &str) -> Option<(String, TablePattern)> {
    let expression = expression.trim_start_matches('^').trim_end_matches('$');
    if ANY_TEXT.replace_all(expression, "").contains('*') {
        return None;
    }
    let name = ANY_TEXT.replace_all(expression, "*").replace(r"\.", ".").replace("[.]", ".");
    let (schema, table) = name.split_once('.')?;
    let quoted = |part: &str| {
        let is_plain = part.chars().all(|c| c.is_alphanumeric() || "_-* ".contains(c));
        is_plain.then(|| format!("\"{}\"", part.replace('*', "\"*\"")))
    };
    let pattern = format!("{}.{}", quoted(schema)?, quoted(table)?).parse().ok()?;
    Some((name, pattern))
}

fn messages(connector: &mut Connector) {
    const PROPERTY: &str = "message.prefix.include.list";
    let literal =
        |text: &str| text.trim_start_matches('^').trim_end_matches('$').replace(r"\.", ".");
    match &connector.take_list(PROPERTY)[..] {
        [prefix] if literal(prefix).parse::<MessagePrefix>().is_ok() => {
            connector.outcome.set("messages", literal(prefix), &[PROPERTY])
        }
        _ => connector.outcome.refuse(
            PROPERTY,
            "walpost reads the messages of exactly one prefix; set WALPOST_MESSAGES to the prefix that the application emits",
        ),
    }
}
