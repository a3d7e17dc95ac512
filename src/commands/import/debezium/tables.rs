//! Turns Debezium's regular expressions for tables and for messages into `--table` and `--messages`.

use std::sync::LazyLock;

use regex::Regex;

use super::connector::Connector;
use super::transforms::Transforms;
use crate::model::name::MessagePrefix;
use crate::model::table_pattern::TablePattern;

const MOST_TABLES: usize = 1_000;
/// The ways in which people write "any text" in such an expression.
static ANY_TEXT: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\.|\\w|\[\^\\?\.\])[*+]").expect("it is valid"));

/// Says whether the tables are a set.
pub(super) fn translate(connector: &mut Connector, transforms: &Transforms) -> bool {
    if transforms.message_decoder.is_some() {
        messages(connector);
    }
    // Debezium 1 also took the older name.
    let property = ["table.include.list", "table.whitelist"]
        .into_iter()
        .find(|it| connector.get(it).is_some());
    let Some(property) = property else {
        match transforms.message_decoder {
            Some(_) => connector.outcome.note(
                "table.include.list",
                "absent, so only messages are read; if the publication has an outbox table too, set WALPOST_TABLE",
            ),
            None => connector.outcome.refuse(
                "table.include.list",
                "it is absent, so Debezium reads every table of the publication; name the outbox in WALPOST_TABLE",
            ),
        }
        return false;
    };
    let mut patterns = Vec::new();
    for expression in connector.take_list(property) {
        let names =
            alternatives(&expression).and_then(|all| all.iter().map(|it| table_name(it)).collect());
        let Some::<Vec<_>>(names) = names else {
            let why = format!(
                "{expression:?} cannot be written as SCHEMA.TABLE with * for any text; add its tables to WALPOST_TABLE"
            );
            connector.outcome.refuse(property, &why);
            continue;
        };
        patterns.extend(
            names.into_iter().filter(|(name, _)| is_outbox(connector, transforms, property, name)),
        );
    }
    for (name, pattern) in &patterns {
        connector.outcome.set("table", pattern.to_string(), &[property]);
        if name.contains(|c: char| c.is_ascii_uppercase()) {
            let note = "Debezium ignores the case of a table's name, and walpost does not; correct WALPOST_TABLE if Postgres has the name in lower case";
            connector.outcome.note(property, note);
        }
    }
    let is_a_set =
        patterns.len() > 1 || patterns.iter().any(|(_, pattern)| pattern.exact().is_none());
    for property in ["table.exclude.list", "schema.exclude.list", "schema.include.list"] {
        match connector.take_unresolved(property) {
            Some(_)
                if patterns
                    .iter()
                    .any(|(name, _)| name.split('.').next().is_some_and(|it| it.contains('*'))) =>
            {
                connector.outcome.refuse(
                    property,
                    "WALPOST_TABLE may match more tables than Debezium reads; narrow it",
                )
            }
            Some(_) => {
                connector.outcome.note(property, "not needed; WALPOST_TABLE names the tables")
            }
            None => {}
        }
    }
    is_a_set
}

/// Debezium's tables for signals and heartbeats are no outboxes, and nor is a table that the router leaves alone.
fn is_outbox(
    connector: &mut Connector,
    transforms: &Transforms,
    property: &str,
    name: &str,
) -> bool {
    let (lower, table) =
        (name.to_lowercase(), name.rsplit('.').next().unwrap_or_default().to_lowercase());
    let query = connector.get("heartbeat.action.query").unwrap_or_default().to_lowercase();
    let mut words = query.split(|c: char| !c.is_alphanumeric() && c != '_');
    let is_for_signals =
        connector.get("signal.data.collection").is_some_and(|it| it.to_lowercase() == lower);
    let is_for_heartbeats = words.any(|word| word == table) && !table.contains("outbox");
    if is_for_signals || is_for_heartbeats {
        connector
            .outcome
            .note(property, &format!("{name:?} is left out, since it serves only Debezium itself"));
        return false;
    }
    let prefix = connector.get("topic.prefix").or(connector.get("database.server.name"));
    let topic = format!("{}.{}", prefix.unwrap_or_default(), name.replace('*', "1"));
    let is_routed =
        transforms.routed_topics.as_ref().is_none_or(|predicate| predicate.admits(&topic));
    if !is_routed {
        let why = format!(
            "the router does not apply to {name:?}, so Debezium sends its change events, and must keep its slot for them"
        );
        connector.outcome.refuse(property, &why);
    }
    is_routed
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
