//! How `recover` and a backfill park events. They run as the owner of the `walpost` schema.

use super::row::JsonEvent;
use crate::model::name::SlotName;
use crate::parking::event::ParkedEvent;
use crate::postgres::{Connection, Json, PgError};

/// Inserts the events into `walpost.parked`, each with the action that the next leader is to take.
///
/// The SQL function `walpost.write_parking` has the same INSERT, for the leader. Neither can use the
/// other: the leader's role may write only through that function, and the function serves only the
/// leader and takes no action. Changing it would take a new schema version. A test in
/// tests/e2e/queries.rs checks that the two store an event alike.
pub async fn park(
    db: &mut Connection,
    slot: &SlotName,
    events: &[ParkedEvent],
) -> Result<(), PgError> {
    if events.is_empty() {
        return Ok(());
    }
    let sql = "
        INSERT INTO walpost.parked (pipeline, position, unit, topic, key, event_id, headers, payload, is_stuck, cause, flaw, action)
        SELECT pipeline, position, decode(unit, 'hex'), decode(topic, 'hex'), decode(key, 'hex'), decode(id, 'hex'),
               decode(headers, 'hex'), decode(payload, 'hex'), cause IS NOT NULL AND action = 'send', cause, flaw, action
        FROM walpost.parking, json_to_recordset($2)
             e(position text, unit text, topic text, key text, id text, headers text, payload text, cause text, flaw text, action text)
        WHERE slot = $1";
    let events = Json(Vec::from_iter(events.iter().map(JsonEvent::parked)));
    db.write("", sql, &[&slot.as_str(), &events]).await.map(drop)
}
