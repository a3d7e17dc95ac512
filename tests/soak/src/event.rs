//! The fields of a Kafka record that the checker compares.

use harness::Record;

#[derive(Clone, Copy)]
pub struct Seen {
    pub id: u128,
    pub aggregate: u32,
    pub place: u32,
}

impl Seen {
    pub fn of(record: &Record) -> Self {
        let aggregate = String::from_utf8_lossy(record.key.as_ref().unwrap()).parse().unwrap();
        Self { id: uuid(record.header("id").unwrap()), aggregate, place: record.number() }
    }
}

pub fn uuid(text: &str) -> u128 {
    u128::from_str_radix(&text.replace('-', ""), 16).unwrap()
}
