//! Finds the outbox router among a connector's transforms, and judges the others and their predicates.

use regex::Regex;

use super::connector::{Connector, FILLED_IN_ELSEWHERE, shown_name, simple_name};

const PREDICATE_NOTE: &str = "taken into account for which tables and transforms matter";

#[derive(Default)]
pub(super) struct Transforms {
    /// What the names of the router's properties begin with.
    pub router: Option<String>,
    /// The router applies only to some of Debezium's own topics, which are named after the tables.
    pub routed_topics: Option<TopicPredicate>,
    /// The same prefix for the transform that decodes WAL messages.
    pub message_decoder: Option<String>,
    /// The same for a `RegexRouter` that follows the outbox router.
    pub regex_router: Option<String>,
}

pub(super) struct TopicPredicate {
    pattern: Regex,
    pub is_negated: bool,
}

impl TopicPredicate {
    pub fn admits(&self, topic: &str) -> bool {
        self.pattern.is_match(topic) != self.is_negated
    }

    fn is_only_for_heartbeats(&self) -> bool {
        let pattern = self.pattern.as_str();
        !self.is_negated && pattern.contains("debezium-heartbeat") && !pattern.contains('|')
    }
}

/// Which records a transform applies to.
enum Condition {
    All,
    Topics(TopicPredicate),
    OnlyTombstones,
    Unknown,
}

pub(super) fn read(connector: &mut Connector) -> Transforms {
    let (mut transforms, aliases) = (Transforms::default(), connector.take_list("transforms"));
    for alias in &aliases {
        let prefix = format!("transforms.{alias}.");
        let property = format!("{prefix}type");
        let (class, shown) = (connector.take(&property).unwrap_or_default(), shown_name(&property));
        let (condition, follows_router) =
            (condition(connector, &prefix), transforms.router.is_some());
        let note = match (simple_name(&class), condition) {
            ("EventRouter", condition @ (Condition::All | Condition::Topics(_)))
                if !follows_router =>
            {
                if let Condition::Topics(predicate) = condition {
                    transforms.routed_topics = Some(predicate);
                }
                transforms.router = Some(prefix);
                "carried over into WALPOST_LAYOUT"
            }
            ("DecodeLogicalDecodingMessageContent", Condition::All | Condition::Topics(_))
                if !follows_router =>
            {
                transforms.message_decoder = Some(prefix);
                "replaced by WALPOST_MESSAGES"
            }
            ("RegexRouter", Condition::All)
                if follows_router && transforms.regex_router.is_none() =>
            {
                transforms.regex_router = Some(prefix);
                "replaced by WALPOST_TOPIC_REGEX"
            }
            ("InsertHeader", Condition::All) => {
                insert_header(connector, &prefix);
                "replaced by WALPOST_HEADER_TEMPLATE"
            }
            ("Filter", Condition::OnlyTombstones) if !follows_router => {
                "not needed; walpost sends nothing for a delete"
            }
            ("Filter", Condition::Topics(it)) if it.is_only_for_heartbeats() => {
                "not needed; walpost sends no heartbeats to your topics"
            }
            _ => {
                let why = "walpost has no equivalent of this transform, in this place of the chain and with this predicate";
                connector.outcome.refuse(shown, why);
                connector.note_prefixed(&prefix, "belongs to a transform that is unsupported");
                continue;
            }
        };
        connector.outcome.note(shown, note);
    }
    match transforms.router {
        Some(_) => connector.outcome.note("transforms", "carried over, as the notes on each transform say"),
        None => connector.outcome.refuse(
            "transforms",
            "no EventRouter that walpost can replace is in use, and walpost sends no change events or whole rows",
        ),
    }
    connector.note_prefixed("predicates", PREDICATE_NOTE);
    transforms
}

fn condition(connector: &mut Connector, prefix: &str) -> Condition {
    let [predicate, negate] = ["predicate", "negate"].map(|name| format!("{prefix}{name}"));
    let (alias, is_negated) = (connector.take(&predicate), connector.take_word(&negate));
    for (name, _) in
        [(&predicate, &alias), (&negate, &is_negated)].iter().filter(|(_, it)| it.is_some())
    {
        connector.outcome.note(shown_name(name), PREDICATE_NOTE);
    }
    let (Some(alias), is_negated) = (alias, is_negated.as_deref() == Some("true")) else {
        return Condition::All;
    };
    let pattern = format!("predicates.{alias}.pattern");
    if connector.get(&pattern).is_some_and(|it| it.contains("${") || it.contains("{{")) {
        connector.outcome.refuse(shown_name(&pattern), FILLED_IN_ELSEWHERE);
        return Condition::All;
    }
    let setting = |name| connector.get(&format!("predicates.{alias}.{name}")).unwrap_or_default();
    match simple_name(setting("type")) {
        "TopicNameMatches" => Regex::new(&format!("^(?:{})$", setting("pattern")))
            .map_or(Condition::Unknown, |pattern| {
                Condition::Topics(TopicPredicate { pattern, is_negated })
            }),
        "RecordIsTombstone" if !is_negated => Condition::OnlyTombstones,
        _ => Condition::Unknown,
    }
}

fn insert_header(connector: &mut Connector, prefix: &str) {
    let properties = ["header", "value.literal"].map(|name| format!("{prefix}{name}"));
    let [name, value] =
        properties.each_ref().map(|property| connector.take(property).unwrap_or_default());
    let is_secret = ["auth", "cred", "key", "pass", "secret", "sign", "token"]
        .iter()
        .any(|it| name.to_lowercase().contains(it));
    // Only a short word is printed. Connect parses the text, and writes a fraction, a date or a list anew.
    let is_word =
        value.len() <= 32 && value.chars().all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c));
    let is_kept = value.parse::<i32>().is_ok_and(|number| number.to_string() == value)
        || (is_word && value.starts_with(char::is_alphabetic) && value != "null");
    if name.is_empty() || name.contains('=') || is_secret || !is_kept {
        let why = "the header may be a secret, or Connect may write its value anew; add it to WALPOST_HEADER_TEMPLATE yourself";
        connector.outcome.note(
            shown_name(&properties[0]),
            "it goes with its value, which is listed as unsupported",
        );
        return connector.outcome.refuse(shown_name(&properties[1]), why);
    }
    let template = format!("{name}={value}");
    connector.outcome.set(
        "header-template",
        template,
        &properties.each_ref().map(|it| shown_name(it)),
    );
}
