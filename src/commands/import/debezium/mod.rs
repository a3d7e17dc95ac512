//! Translates a Debezium connector with the outbox router. It follows what Debezium does with a property, which is
//! not always what the file seems to say.
//!
//! Each part takes the properties that it understands out of the `connector`. `other_properties` accounts for those
//! that are left, so none passes in silence. No message repeats a value that could be a secret.

mod connection;
mod connector;
mod converters;
mod cut_over;
mod other_properties;
mod router;
mod tables;
#[cfg(test)]
mod tests;
mod transforms;

use self::connector::Connector;
use super::file::Properties;
use super::outcome::Outcome;
use crate::commands::record_flags;
use crate::model::error::Result;

pub(super) fn translate(properties: Properties, worker: Option<Properties>) -> Result<Outcome> {
    let mut connector = Connector::new(properties, worker);
    let class = connector.take("connector.class").unwrap_or_default();
    if !class.ends_with("PostgresConnector") {
        connector
            .outcome
            .refuse("connector.class", "walpost replaces only Debezium's PostgresConnector");
        return Ok(connector.outcome);
    }
    connector.outcome.set("layout", "debezium", &["connector.class"]);
    let transforms = transforms::read(&mut connector);
    let tables = tables::translate(&mut connector, &transforms);
    let slot = connection::translate_postgres(
        &mut connector,
        tables.has_others || transforms.router.is_none(),
    );
    if let Some(prefix) = &transforms.router {
        let value = router::translate(&mut connector, prefix, &transforms);
        converters::translate(&mut connector, &value)?;
    }
    connection::translate_kafka(&mut connector);
    other_properties::account_for(&mut connector);
    let mut outcome = connector.outcome;
    if let Err(why) = record_flags::check_among(outcome.flags()) {
        outcome.refuse("the record's settings", &why);
    }
    if transforms.router.is_some() {
        cut_over::add_steps(&mut outcome, slot, tables.is_a_set);
    }
    Ok(outcome)
}
