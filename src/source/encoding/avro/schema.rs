//! An Avro schema with its names resolved, in the form that the writer needs.

use std::sync::Arc;

use foldhash::HashMap;

#[derive(Debug)]
pub struct AvroSchema {
    pub(super) root: Type,
    pub(super) records: Vec<Record>,
}

/// Its clones share their parts, since a named type may be used many times.
#[derive(Clone, Debug)]
pub(super) enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String,
    Bytes(Size),
    Enum(Arc<HashMap<String, usize>>),
    Array(Arc<Type>),
    Map(Arc<Type>),
    Union(Arc<[Branch]>),
    /// An index into the schema's records, since a record may contain itself.
    Record(usize),
    Decimal {
        precision: usize,
        scale: usize,
        size: Size,
    },
    BigDecimal,
    UuidText,
    UuidBytes(Size),
    Date,
    Time(Clock, TimeUnit),
    Duration,
}

/// The length of a `fixed`, or `None` for `bytes`.
pub(super) type Size = Option<usize>;

#[derive(Clone, Copy, Debug)]
pub(super) enum Clock {
    TimeOfDay,
    Utc,
    Local,
}

#[derive(Clone, Copy, Debug, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(super) enum TimeUnit {
    Milliseconds = 1_000_000,
    Microseconds = 1_000,
    Nanoseconds = 1,
}

#[derive(Debug)]
pub(super) struct Branch {
    /// The name under which Avro's own JSON encoding wraps a value of this branch. A logical type goes by the type
    /// that it is stored as.
    pub name: String,
    pub avro_type: Type,
}

#[derive(Debug, Default)]
pub(super) struct Record {
    pub fields: Vec<Field>,
    pub indexes: HashMap<String, usize>,
}

#[derive(Debug)]
pub(super) struct Field {
    pub name: String,
    pub avro_type: Type,
    pub default: Option<serde_json::Value>,
}
