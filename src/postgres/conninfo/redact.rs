//! Writes a connection string again without its password, so that it can be printed.

use super::{ConnInfo, syntax};

/// Gives `None` if no part of the text is safe to print. That is so if the text is faulty, since a
/// mistake can put a password anywhere, or if it has a secret that no variable could stand in for.
pub fn without_password(text: &str) -> Option<String> {
    ConnInfo::parse(text, &|name| std::env::var(name).ok()).ok()?;
    let (secrets, public): (Vec<_>, Vec<_>) = (syntax::parse(text).ok()?.into_iter())
        .partition(|(key, _)| key.contains("password") || key.contains("secret"));
    if secrets.is_empty() {
        return Some(text.into());
    }
    if secrets.iter().any(|(key, _)| key != "password") {
        return None;
    }
    let url = text.split_once("://").and_then(|(scheme, rest)| {
        let (login, server) = rest.rsplit_once('@')?;
        Some(format!("{scheme}://{}@{server}", login.split_once(':')?.0))
    });
    let url = url.filter(|url| syntax::parse(url).is_ok_and(|pairs| pairs == public));
    Some(url.unwrap_or_else(|| public.iter().map(pair).collect::<Vec<_>>().join(" ")))
}

fn pair((key, value): &(String, String)) -> String {
    match value.is_empty() || value.contains(|c: char| c.is_whitespace() || "'\\".contains(c)) {
        true => format!("{key}='{}'", value.replace('\\', r"\\").replace('\'', r"\'")),
        false => format!("{key}={value}"),
    }
}
