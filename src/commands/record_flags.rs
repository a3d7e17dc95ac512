//! The record flags as data: which of them were given, and with which values. That is the form in which the
//! pipeline record remembers them.

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};

use super::layout::LayoutFlags;
use crate::model::error::{Error, Result};
use crate::pipeline::settings::RecordFlags;

/// The record flags that a command was given, on its command line or in its environment.
#[derive(Clone)]
pub struct GivenRecordFlags(RecordFlags);

fn definitions() -> Command {
    LayoutFlags::augment_args(Command::new("walpost").no_binary_name(true))
}

impl Args for GivenRecordFlags {
    fn augment_args(command: Command) -> Command {
        LayoutFlags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        LayoutFlags::augment_args_for_update(command)
    }
}

impl FromArgMatches for GivenRecordFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |flag: &Arg| {
            let id = flag.get_id().as_str();
            matches.value_source(id).filter(|source| *source != ValueSource::DefaultValue)?;
            let values = match flag.get_action().takes_values() {
                true => matches.get_raw(id)?.map(|value| value.to_string_lossy().into()).collect(),
                false => vec![matches.get_flag(id).to_string()],
            };
            Some((flag.get_long()?.to_owned(), values))
        };
        Ok(Self(definitions().get_arguments().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

impl GivenRecordFlags {
    pub fn alone(&self) -> RecordFlags {
        self.0.clone()
    }

    /// Adds each recorded flag that is neither given nor excluded by one that is. Flags that were recorded
    /// for another `--layout` do not apply.
    pub fn over(&self, recorded: &RecordFlags) -> RecordFlags {
        let preset = |flags: &RecordFlags| Some(flags.get("layout")?.concat().to_lowercase());
        if preset(&self.0).is_some_and(|given| given != preset(recorded).unwrap_or("native".into()))
        {
            return self.alone();
        }
        let definitions = definitions();
        let excludes = |one: &str, other: &str| {
            let flag = definitions.get_arguments().find(|flag| flag.get_long() == Some(one));
            let excluded =
                flag.map(|flag| definitions.get_arg_conflicts_with(flag)).unwrap_or_default();
            excluded.iter().any(|flag| flag.get_long() == Some(other))
        };
        let mut flags = recorded.clone();
        flags.retain(|name, _| {
            !self.0.keys().any(|given| excludes(given, name) || excludes(name, given))
        });
        flags.extend(self.alone());
        flags
    }
}

/// The flags as the words of a command line.
pub fn to_arguments(flags: &RecordFlags) -> Vec<String> {
    let definitions = definitions();
    let is_switch = |name: &str| {
        let flag = definitions.get_arguments().find(|flag| flag.get_long() == Some(name));
        flag.is_some_and(|flag| !flag.get_action().takes_values())
    };
    let pairs =
        flags.iter().flat_map(|(name, values)| values.iter().map(move |value| (name, value)));
    let word = |(name, value): (&String, &String)| match is_switch(name) {
        true => (value == "true").then(|| format!("--{name}")),
        false => Some(format!("--{name}={value}")),
    };
    pairs.filter_map(word).collect()
}

/// Says what is wrong with those of the flags that are record flags.
pub fn check_among(flags: &RecordFlags) -> Result<(), String> {
    let (mut flags, definitions) = (flags.clone(), definitions());
    flags.retain(|name, _| definitions.get_arguments().any(|flag| flag.get_long() == Some(name)));
    let layout =
        parse(&flags).map_err(|error| error.notes.concat().replace("error: ", ""))?.layout();
    layout.map(drop).map_err(|error| error.cause)
}

/// The given flags have been parsed once already, so only a recorded flag can be at fault here.
pub fn parse(flags: &RecordFlags) -> Result<LayoutFlags> {
    let matches =
        definitions().mut_args(|flag| flag.env(None)).try_get_matches_from(to_arguments(flags));
    matches.and_then(|matches| LayoutFlags::from_arg_matches(&matches)).map_err(|error| {
        Error::fatal("the pipeline was last run with record flags that this release does not know")
            .note(error.to_string().lines().next().unwrap_or_default())
            .next("upgrade walpost")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn given(line: &str) -> GivenRecordFlags {
        let matches = definitions().try_get_matches_from(line.split_whitespace()).unwrap();
        GivenRecordFlags::from_arg_matches(&matches).unwrap()
    }

    #[test]
    fn a_given_flag_replaces_the_recorded_one_and_those_that_it_excludes() {
        let recorded =
            "--header a=x --header b=y --key-header k --tombstone-if-empty --topic-column t";
        let recorded = given(recorded).alone();
        for (line, merged) in [
            ("", "--header=a=x --header=b=y --key-header=k --tombstone-if-empty --topic-column=t"),
            (
                "--header c=z --key-column id --topic-template orders --layout NATIVE",
                "--header=c=z --key-column=id --layout=NATIVE --tombstone-if-empty --topic-template=orders",
            ),
            ("--layout debezium", "--layout=debezium"),
        ] {
            let flags = given(line).over(&recorded);
            assert_eq!(to_arguments(&flags).join(" "), merged);
            assert!(parse(&flags).is_ok());
        }
    }
}
