//! The trouble that a leader has recorded, and the health of a pipeline as Postgres alone shows it. The table
//! is defined in sql/schema/trouble.sql.

use serde::{Deserialize, Serialize};

use super::catalog::Catalog;
use super::checks;
use super::state::PipelineState;
use crate::model::advice::{Advice, Step};
use crate::model::error::Error;
use crate::model::health::{Awaited, Health, Trouble, TroubleKind};
use crate::model::name::SlotName;
use crate::model::pipeline::Pipeline;
use crate::postgres::{Connection, Params, PgError};

/// The column `details`.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Details {
    topic: Option<String>,
    cause: String,
    notes: Vec<String>,
    next: Option<Advice>,
}

/// Stores the trouble, or removes the stored one. It does nothing if another walsender holds the slot.
pub async fn write(
    db: &mut Connection,
    slot: &SlotName,
    walsender: i32,
    trouble: Option<&Trouble>,
) -> Result<(), PgError> {
    let details = trouble.map(|Trouble { kind, error, .. }| Details {
        topic: kind.topic().map(String::from),
        cause: error.cause.clone(),
        notes: error.notes.clone(),
        next: error.next.clone(),
    });
    let details = serde_json::to_vec(&details).map_err(std::io::Error::from)?;
    let params: Params = &[
        &slot.as_str(),
        &walsender,
        &trouble.map(|trouble| trouble.kind.name()),
        &trouble.and_then(|trouble| trouble.kind.awaited()).map(Awaited::name),
        &trouble.and_then(|trouble| trouble.since),
        &trouble.and_then(|trouble| trouble.position),
        &details.as_slice(),
    ];
    let settings = "SET LOCAL synchronous_commit = local; SET LOCAL lock_timeout = '500ms'";
    let sql = "SELECT walpost.note_trouble($1, $2, $3, $4, $5, $6, $7)";
    db.write(settings, sql, params).await.map(drop)
}

pub async fn read(
    db: &mut Connection,
    catalog: &Catalog,
    slot: &SlotName,
) -> Result<Option<Trouble>, PgError> {
    if !catalog.state.as_ref().is_some_and(PipelineState::can_note_leader) {
        return Ok(None);
    }
    let sql = "SELECT * FROM walpost.read_trouble($1)";
    let Some(row) = db.query_opt(sql, &[&slot.as_str()]).await? else { return Ok(None) };
    let details: Option<&[u8]> = row.try_get("details")?;
    let details = details.and_then(|json| serde_json::from_slice(json).ok());
    let Details { topic, cause, notes, next } = details.unwrap_or_else(|| Details {
        cause: "the leader has recorded why, which only a role with REPLICATION may read".into(),
        next: Some("use the role of walpost run, or the owner of the walpost schema".into()),
        ..Details::default()
    });
    let kind = match (row.try_get("state")?, row.try_get("waiting_for")?) {
        ("waiting", Some("postgres")) => TroubleKind::Waiting(Awaited::Postgres),
        ("waiting", Some("topic")) => {
            TroubleKind::Waiting(Awaited::Topic(topic.unwrap_or("…".into())))
        }
        ("waiting", Some("registry")) => TroubleKind::Waiting(Awaited::Registry),
        ("waiting", _) => TroubleKind::Waiting(Awaited::Kafka),
        ("halted", _) => TroubleKind::Halted,
        _ => TroubleKind::Broken,
    };
    let trouble = Trouble {
        kind,
        since: row.try_get("since")?,
        position: row.try_get("at_position")?,
        error: Error { notes, next, ..Error::fatal(cause) },
    };
    // A leader may have delivered the event, and died before it could remove the record.
    let confirmed = catalog.slot.as_ref().map(|slot| slot.confirmed);
    let is_over = trouble.position.is_some_and(|position| Some(position.commit) < confirmed);
    Ok((!is_over).then_some(trouble))
}

pub async fn health(
    db: &mut Connection,
    catalog: &Catalog,
    pipeline: &Pipeline,
) -> Result<Health, PgError> {
    let has_leader = match checks::pipeline(catalog, pipeline) {
        Ok(slot) => slot.holder.is_some(),
        Err(error) => return Ok(Health::Trouble(Trouble::found(TroubleKind::Broken, error))),
    };
    let (no_leader, start) = ("no walpost run holds the slot", Step::walpost("run"));
    let left_out = checks::all_can_join(catalog, pipeline).err();
    let left_out =
        left_out.map(|error| Trouble::found(TroubleKind::Waiting(Awaited::Publication), error));
    let recorded = read(db, catalog, &pipeline.slot).await?;
    if let (None, Some(trouble)) = (&recorded, left_out) {
        return Ok(Health::Trouble(trouble));
    }
    Ok(match recorded {
        None if has_leader => Health::Streaming,
        None => {
            let error = Error::fatal(no_leader).next(start);
            Health::Trouble(Trouble::found(TroubleKind::Waiting(Awaited::Leader), error))
        }
        Some(mut trouble) if !has_leader && trouble.kind.awaited().is_some() => {
            let error =
                trouble.error.note(format!("That is from the last leader, and now {no_leader}."));
            let next = error.next.unwrap_or_default().then_in_any_case(start);
            trouble.error = Error { next: Some(next), ..error };
            Health::Trouble(trouble)
        }
        Some(trouble) => Health::Trouble(trouble),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn details_keep_the_form_in_which_they_are_stored() {
        let stored = r#"{"topic":"t","cause":"c","notes":["n"],"next":[[
            {"lead_in":"l","action":{"shell":[{"flag":null,"value":"ls","meaning":null}]}},
            {"action":{"walpost":{"name":["run"],"arguments":[{"flag":"--x","value":"X","meaning":"m"}]}}}
        ],[{"action":{"sql":"SELECT"}},{"action":{"prose":"p"}}]]}"#;
        let next = Advice::from(Step::shell(["ls"]).lead_in("l"))
            .then(Step::walpost("run").with_variable("--x", "X", "m"))
            .or(Step::sql("SELECT"))
            .then("p");
        let (topic, notes) = (Some("t".into()), vec!["n".into()]);
        let expected = Details { topic, cause: "c".into(), notes, next: Some(next) };
        assert_eq!(serde_json::from_str::<Details>(stored).unwrap(), expected);
    }
}
