//! Reads an `hstore` as Postgres prints it: `"name"=>"value", "other"=>NULL`.

/// A name and its value.
type Pair = (String, Option<String>);

/// Takes the first pair off `text`. It gives `None` if the text does not begin with a pair.
pub(super) fn next_pair(text: &mut &str) -> Option<Pair> {
    let name = quoted(text)?;
    *text = text.strip_prefix("=>")?;
    let value = match text.strip_prefix("NULL") {
        Some(rest) => {
            *text = rest;
            None
        }
        None => Some(quoted(text)?),
    };
    *text = text.strip_prefix(", ").unwrap_or(text);
    Some((name, value))
}

fn quoted(text: &mut &str) -> Option<String> {
    let (mut chars, mut value) = (text.strip_prefix('"')?.chars(), String::new());
    loop {
        match chars.next()? {
            '"' => break,
            '\\' => value.push(chars.next()?),
            c => value.push(c),
        }
    }
    *text = chars.as_str();
    Some(value)
}
