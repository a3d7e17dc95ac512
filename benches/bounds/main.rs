//! Measures the work whose cost could grow without bound, at its usual size and at ten times that.

mod idle;
mod large_messages;
mod large_rows;
mod memory;
mod parked;
mod refusals;
mod rotation;
mod rounds;
mod table;
mod tenants;
mod topics;

use self::table::Table;

type Part = (&'static str, fn(&mut Table));

const PARTS: [Part; 8] = [
    ("topics", topics::measure),
    ("tenants", tenants::measure),
    ("refusals", refusals::measure),
    ("large-rows", large_rows::measure),
    ("large-messages", large_messages::measure),
    ("parked", parked::measure),
    ("idle", idle::measure),
    ("rotation", rotation::measure),
];

fn main() {
    // Cargo adds a flag of its own.
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(wanted.iter().all(|name| names.contains(&name.as_str())), "the parts are {names:?}");
    let mut table = Table::begin();
    for (name, measure) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|part| part == name) {
            measure(&mut table);
        }
    }
    table.finish();
}
