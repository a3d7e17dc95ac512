//! Lists a binary's commands, flags and variables from its `--help`, without the prose.

use std::path::Path;

use harness::Walpost;

const LAST_RESORTS: [&str; 3] = ["outbox", "walpost", "at-least-once"];

/// Gives lines for this command and for every command below it.
pub fn describe(binary: &Path, command: &[&str]) -> Vec<String> {
    let help = Walpost::at(binary, command).args(&["--help"]).finish().succeeds().stdout.clone();
    let name = [&["walpost"], command].concat().join(" ");
    let mut lines = vec![format!("command {name}")];
    for flag in flag_entries(&help) {
        let usage = describe_flag(&flag);
        lines.extend(usage.strip_suffix(" [VALUE]").map(|bare| format!("flag {name} {bare}")));
        lines.push(format!("flag {name} {usage}"));
        let long = flag.split_whitespace().find(|word| word.starts_with("--")).unwrap();
        lines
            .extend(describe_values(&flag).iter().map(|fact| format!("flag {name} {long} {fact}")));
    }
    for subcommand in subcommands(&help) {
        lines.extend(describe(binary, &[command, &[subcommand]].concat()));
    }
    lines
}

fn indent(line: &str) -> usize {
    line.len() - line.trim_start().len()
}

fn subcommands(help: &str) -> Vec<&str> {
    let section =
        help.lines().skip_while(|line| *line != "Commands:").take_while(|line| !line.is_empty());
    let names =
        section.filter(|line| indent(line) == 2).filter_map(|line| line.split_whitespace().next());
    names.filter(|name| *name != "help").collect()
}

/// Each flag's line, with the more deeply indented lines that describe it.
fn flag_entries(help: &str) -> Vec<String> {
    const FLAG_INDENT: usize = 6;
    let mut entries = Vec::<String>::new();
    for line in help.lines().take_while(|line| !line.starts_with("Example")) {
        match entries.last_mut() {
            _ if line.trim().is_empty() => {}
            Some(entry) if indent(line) > FLAG_INDENT => *entry += &format!("\n{}", line.trim()),
            _ => entries.push(line.trim().into()),
        }
    }
    entries.retain(|entry| entry.starts_with('-'));
    entries
}

/// The flag's names, and whether it takes a value. What the help calls that value may change.
fn describe_flag(entry: &str) -> String {
    let usage = entry.lines().next().unwrap().split("  ").next().unwrap();
    let word = |word| match word {
        word if str::starts_with(word, '<') => "VALUE",
        word if word.starts_with('[') => "[VALUE]",
        word => word,
    };
    usage.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

/// The flag's variable, its default and its possible values.
fn describe_values(entry: &str) -> Vec<String> {
    let in_brackets =
        |text: &str, label: &str| Some(text.split_once(label)?.1.split(']').next()?.to_owned());
    let text = entry.replace('\n', " ");
    let mut facts = Vec::new();
    if let Some((_, rest)) = text.split_once("[env: ") {
        facts.push(format!("reads {}", rest.split(['=', ']']).next().unwrap()));
        // clap prints the real default after the variable. One before the variable is prose.
        facts.extend(in_brackets(rest, "[default: ").map(|value| format!("defaults to {value}")));
    }
    // A flag that can come from the pipeline record has its last resort only in prose. The tests of
    // `init`, `run` and `doctor` that give no such flag show that the prose is true.
    let (prose, _) = text.split_once("[env: ").unwrap_or_default();
    let in_prose = in_brackets(prose, "[default: ").unwrap_or_default();
    let last_resort = in_prose.rsplit(' ').next().filter(|word| LAST_RESORTS.contains(word));
    facts.extend(last_resort.map(|value| format!("defaults to {value}")));
    let on_one_line = in_brackets(&text, "[possible values: ").unwrap_or_default();
    let listed = entry.lines().filter_map(|line| line.strip_prefix("- ")?.split(':').next());
    let values = on_one_line.split_terminator(", ").chain(listed);
    facts.extend(values.map(|value| format!("takes {value}")));
    facts
}
