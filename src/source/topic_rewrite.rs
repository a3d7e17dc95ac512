//! `--topic-regex` and `--topic-replacement`.
//!
//! The rule is that of Kafka Connect's `RegexRouter`, so that a connector's topics stay the same. If the expression
//! matches the whole topic, its first match is replaced. Any other topic is left as it is.

use regex::Regex;

use super::template::is_legal_topic;

#[derive(Clone, Debug)]
pub struct TopicRewrite {
    pattern: Regex,
    /// The pattern, between anchors.
    whole: Regex,
    replacement: String,
    pieces: Vec<Piece>,
}

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    Group(usize),
}

impl TopicRewrite {
    pub fn new(pattern: &str, replacement: &str) -> Result<Self, String> {
        let compile = |pattern: &str| {
            // The library's message first repeats the pattern, over several lines.
            Regex::new(pattern).map_err(|error| {
                let reason = error.to_string().lines().last().unwrap_or_default().to_owned();
                format!("the regular expression is not valid: {}", reason.replace("error: ", ""))
            })
        };
        let (pattern, whole) = (compile(pattern)?, compile(&format!("^(?:{pattern})$"))?);
        let pieces = parse_replacement(replacement, &pattern)?;
        Ok(Self { pattern, whole, replacement: replacement.into(), pieces })
    }

    pub fn pattern(&self) -> &str {
        self.pattern.as_str()
    }

    pub fn replacement(&self) -> &str {
        &self.replacement
    }

    /// Gives `None` if the topic stays as it is.
    pub fn apply(&self, topic: &str) -> Option<String> {
        let groups = self.pattern.captures(topic)?;
        let first = groups.get_match().range();
        if first != (0..topic.len()) && !self.whole.is_match(topic) {
            return None;
        }
        let replaced = self.pieces.iter().map(|piece| match piece {
            Piece::Text(text) => text,
            Piece::Group(index) => groups.get(*index).map_or("", |group| group.as_str()),
        });
        Some(
            [&topic[..first.start]]
                .into_iter()
                .chain(replaced)
                .chain([&topic[first.end..]])
                .collect(),
        )
    }
}

/// As in Java, `$1_x` is group 1 and then `_x`, and a group that the pattern lacks is an error.
fn parse_replacement(text: &str, pattern: &Regex) -> Result<Vec<Piece>, String> {
    let mut parts = text.split('$');
    let mut pieces = vec![Piece::Text(parts.next().unwrap_or_default().into())];
    let numbered =
        |digits: &str| digits.parse().ok().filter(|&index| index < pattern.captures_len());
    for part in parts {
        let group = match part.strip_prefix('{').and_then(|rest| rest.split_once('}')) {
            Some((name, rest)) => {
                let named = pattern.capture_names().position(|known| known == Some(name));
                named.or(numbered(name)).zip(Some(rest))
            }
            None => {
                let digits = part.bytes().take_while(u8::is_ascii_digit).count();
                (1..=digits).rev().find_map(|end| numbered(&part[..end]).zip(Some(&part[end..])))
            }
        };
        let (index, rest) = group.ok_or(
            "after a $ the replacement must name a group of the expression, as in $1 or ${name}",
        )?;
        pieces.extend([Piece::Group(index), Piece::Text(rest.into())]);
    }
    let example = pieces.iter().map(|it| if let Piece::Text(text) = it { text } else { "x" });
    match is_legal_topic(&example.collect::<String>()) {
        true => Ok(pieces),
        false => Err("the replacement gives no topic: a name has only letters, digits, dots, \
                      dashes and underscores"
            .into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_is_rewritten_as_kafka_connect_does() {
        for (pattern, replacement, topic, expected) in [
            ("(?<kind>.*)", "shop.${kind}.v1", "Order", Some("shop.Order.v1")),
            (r"(\w+)\.(\w+)", "$2_$10", "a.b", Some("b_a0")),
            ("(x)?Order", "a${1}b", "Order", Some("ab")),
            ("Order", "orders", "OrderLine", None),
            ("Order|OrderLine", "orders.", "OrderLine", Some("orders.Line")),
            ("(Order|OrderLine)$", "orders", "OrderLine", Some("orders")),
        ] {
            let rewrite = TopicRewrite::new(pattern, replacement).unwrap();
            assert_eq!(rewrite.apply(topic).as_deref(), expected, "{pattern}");
        }
        for (pattern, replacement) in [
            ("(", "a"),
            ("a)(b", "a"),
            ("(a)", "$2"),
            ("(a)", "${b}"),
            ("a", "$"),
            ("a", "a b"),
            ("a", ""),
        ] {
            assert!(TopicRewrite::new(pattern, replacement).is_err(), "{pattern} {replacement}");
        }
    }
}
