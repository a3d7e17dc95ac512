//! What walpost says and refuses in a database that is, or may be, a copy.
//!
//! Only the operator knows whether such a database replaces the original or lives beside it. So each
//! message offers both ways on: `recover` and `init --fresh`.

use tracing::warn;

use super::catalog::Catalog;
use super::origin::Origin;
use super::settings::{RecordFlags, parse_layout_text};
use super::state::PipelineState;
use crate::model::advice::{Advice, Step, TopicFlags};
use crate::model::error::{Class, Error, Result};
use crate::model::event::Delivery;
use crate::model::pipeline::Pipeline;
use crate::source::{Layout, layout_text};

const IF_REPLACEMENT: &str = "if this database replaces the old one";
const IF_COPY: &str = "if this database is a copy";

/// Checks that the pipeline was recorded in this database.
pub fn check_database(catalog: &Catalog, state: &PipelineState, pipeline: &Pipeline) -> Result<()> {
    check_not_beside_original(catalog, pipeline)?;
    if state.provenance.origin != Origin::OtherDatabase {
        return Ok(());
    }
    let place = match state.is_of_this_cluster {
        true => "another database",
        false => "another Postgres cluster: the system id has changed",
    };
    let cause = format!("the pipeline of slot \"{}\" was recorded in {place}", pipeline.slot);
    Err(Error::fatal(cause)
        .note("This database is a copy, or has been moved. After a move, committed events may not have reached Kafka.")
        .next(recover())
        .or(start_fresh(state, pipeline, false)))
}

/// Slot names are shared by all databases of a server, so a copy cannot have its original's slot.
pub fn check_not_beside_original(catalog: &Catalog, pipeline: &Pipeline) -> Result<()> {
    let Some(state) = &catalog.state else { return Ok(()) };
    let slot = catalog.slot.as_ref().filter(|slot| !slot.in_this_database);
    let (Some(other), Origin::OtherDatabase) =
        (slot.and_then(|slot| slot.database.as_ref()), state.provenance.origin)
    else {
        return Ok(());
    };
    let name = &pipeline.slot;
    let retire = format!(
        "if this database replaces {other:?}, first stop the walpost run of that one, and drop slot \"{name}\" there"
    );
    Err(Error::fatal(format!(
        "the pipeline of slot \"{name}\" was recorded in another database, and the slot belongs to database {other:?}"
    ))
    .note("This database is a copy. Slot names are shared by the whole server, so a copy needs a name of its own.")
    .next(start_fresh(state, pipeline, false))
    .or(Advice::from(retire).then(Step::walpost("recover --dry-run"))))
}

/// Gives an error about a gap both ways on, if the gap may be the sign of a copy.
pub fn with_both_ways(error: Error, catalog: &Catalog, pipeline: &Pipeline) -> Error {
    let Some(state) = &catalog.state else { return error };
    if let Err(Error { notes, next, .. }) = check_database(catalog, state, pipeline) {
        return Error { notes, next, ..error };
    }
    let note = "The last leader ran on another server, or Postgres has restarted since. A copy of a server looks the same.";
    match state.provenance.origin {
        Origin::ThisServer => error,
        _ => or_start_fresh(error.note(note), catalog, pipeline),
    }
}

/// Adds `init --fresh` to the error's advice, unless the pipeline is known to be this database's own.
pub fn or_start_fresh(error: Error, catalog: &Catalog, pipeline: &Pipeline) -> Error {
    let Some(state) =
        catalog.state.as_ref().filter(|state| state.provenance.origin != Origin::ThisServer)
    else {
        return error;
    };
    // `init --fresh` leaves a pipeline alone that has a working slot and no gap in its record.
    let has_working_slot = state.provenance.origin == Origin::OtherServer
        && catalog.slot.as_ref().is_some_and(|slot| slot.in_this_database && !slot.lost)
        && state.gap.is_none()
        && error.class != Class::Gap;
    error.or(start_fresh(state, pipeline, has_working_slot))
}

/// Checks that a recovery in what may be a copy sends to the original's topics. A database that sends
/// elsewhere is no replacement, and recovering it would send all the original's rows there.
pub fn check_same_topics(
    state: &PipelineState,
    pipeline: &Pipeline,
    layout: &Layout,
) -> Result<()> {
    let Some(error) = other_topics(state, layout) else { return Ok(()) };
    let topic_flags = [
        "--other-layout",
        "--layout",
        "--topic-prefix",
        "--topic-template",
        "--topic-column",
        "--topic-regex",
        "--topic-replacement",
    ];
    let as_recorded = topic_flags.into_iter().fold(Step::again(), Step::without);
    Err(error
        .note("To recover it would send the original's rows to the new topics. To change the topics of a real replacement, recover it first.")
        .next(start_fresh(state, pipeline, false))
        .or(as_recorded.lead_in(IF_REPLACEMENT)))
}

/// Checks that a leader does not change an exactly-once pipeline's server and its topics at once. While the
/// original has no leader, that is the only sign of a copy of its data files.
pub fn check_leader_topics(catalog: &Catalog, pipeline: &Pipeline, layout: &Layout) -> Result<()> {
    let Some(state) = &catalog.state else { return Ok(()) };
    let matters = state.delivery == Delivery::ExactlyOnce && state.provenance.is_last_server_known;
    let Some(error) = other_topics(state, layout).filter(|_| matters) else { return Ok(()) };
    let vouch = Step::sql(format!("SELECT walpost.note_server('{}', false)", state.id));
    Err(error
        .note("A leader in a copy of the data files would fence the original's leader.")
        .next(start_fresh(state, pipeline, true))
        .or(vouch.lead_in("if this database is the original, after a restart or a failover"))
        .then(Step::again()))
}

/// An error without advice, if the database may be a copy and the layout has other topics than the last leader's.
fn other_topics(state: &PipelineState, layout: &Layout) -> Option<Error> {
    let recorded =
        state.layout.as_ref().filter(|_| state.provenance.origin != Origin::ThisServer)?;
    (topics(recorded) != topics(&layout_text(layout))).then(|| {
        Error::fatal(
            "this database may be a copy, and the flags name other topics than the pipeline has",
        )
        .note(format!(
            "The pipeline last ran on another server, or before a restart, with: {recorded}"
        ))
    })
}

/// Warns a command that goes on in what may be a copy. `consequence` says what it does there.
pub fn warn_if_possible(catalog: &Catalog, pipeline: &Pipeline, consequence: &str) {
    let Some(state) = &catalog.state else { return };
    let is_possible = match state.provenance.origin {
        Origin::ThisServer => false,
        Origin::OtherServer => catalog.slot.is_none(),
        Origin::OtherDatabase => true,
    };
    if is_possible {
        let fresh = start_fresh(state, pipeline, false);
        warn!(
            "the pipeline was recorded on another server or in another database, and {consequence}; {fresh}"
        );
    }
}

/// The parts of a layout's flags that decide its topics.
fn topics(flags: &str) -> [Option<Vec<String>>; 4] {
    let mut flags = parse_layout_text(flags);
    let preset = flags.remove("layout").filter(|preset| preset != &["native"]);
    let [template, prefix, regex, replacement] =
        ["topic-template", "topic-prefix", "topic-regex", "topic-replacement"]
            .map(|it| flags.remove(it));
    [template.or(preset), prefix, regex, replacement]
}

/// The error for a database whose pipeline has a leader elsewhere. `has_slot` says that the slot was copied too.
pub fn original_is_running(state: &PipelineState, pipeline: &Pipeline, has_slot: bool) -> Error {
    let stop = format!("{IF_REPLACEMENT}, first stop every walpost run of the old one");
    Error::fatal(format!(
        "the pipeline of slot \"{}\" is still running on another database",
        pipeline.slot
    ))
    .note("Its leader has just written to Kafka, so this database is a copy. Nothing was sent.")
    .next(start_fresh(state, pipeline, has_slot))
    .or(Advice::from(stop).then(Step::again()))
}

fn recover() -> Step {
    Step::walpost("recover --dry-run").lead_in(IF_REPLACEMENT)
}

/// The steps that give a copy a pipeline of its own. With `drops_slot`, they begin by dropping the copied slot.
pub fn start_fresh(state: &PipelineState, pipeline: &Pipeline, drops_slot: bool) -> Advice {
    let slot_for_copy = state.provenance.slot_for_copy.as_ref();
    let step = |words| match slot_for_copy {
        // No record has the new slot's name, so none can supply the other two names.
        Some(slot) => state
            .with_sources(Step::walpost(words).with("--slot", slot))
            .with("--publication", &pipeline.publication),
        None => Step::walpost(words),
    };
    let drop_slot = Step::sql(format!("SELECT pg_drop_replication_slot('{}')", pipeline.slot));
    match drops_slot {
        true => Advice::from(drop_slot.lead_in(IF_COPY)).then(step("init --fresh")),
        false => step("init --fresh").lead_in(IF_COPY).into(),
    }
    .then(
        step("run")
            .for_a_copy(recorded_topics(state))
            .lead_in("with topics that are the copy's own"),
    )
}

/// The topic flags of the last leader, or else of `init`.
fn recorded_topics(state: &PipelineState) -> TopicFlags {
    let mut flags = match (&state.settings, &state.layout) {
        (Some(settings), _) => settings.record_flags.clone(),
        (None, layout) => parse_layout_text(layout.as_deref().unwrap_or_default()),
    };
    let mut value = |flag| flags.remove(flag)?.pop().filter(|value| !value.is_empty());
    TopicFlags { prefix: value("topic-prefix"), template: value("topic-template") }
}

/// Checks that a copy's pipeline does not lose its topic prefix by oversight, and so write to the original's topics.
pub fn check_keeps_prefix(catalog: &Catalog, given: &RecordFlags) -> Result<()> {
    let state = catalog.state.as_ref().filter(|state| state.provenance.is_fresh);
    match state.and_then(|state| recorded_topics(state).prefix) {
        Some(prefix) if !given.contains_key("topic-prefix") => Err(Error::fatal(format!(
            "this pipeline began as a copy, and its topics had the prefix {prefix:?}"
        ))
        .note("Without the prefix, its events may go to the original's topics.")
        .next(Step::again().with("--topic-prefix", prefix))
        .or(Step::again().with("--topic-prefix", "").lead_in("if it should have none"))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_flags_that_choose_topics_are_compared() {
        assert_eq!(topics("--layout native"), topics("--header 'a=b'"));
        assert_eq!(
            topics("--topic-template 't'"),
            topics("--layout debezium --topic-template 't'")
        );
        for other in [
            "--layout debezium",
            "--topic-prefix 'staging.'",
            "--topic-template 't'",
            "--topic-regex '.*' --topic-replacement 't'",
        ] {
            assert_ne!(topics("--layout native"), topics(other));
        }
    }
}
