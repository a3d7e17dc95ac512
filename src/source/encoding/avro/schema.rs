//! An Avro schema with its names resolved, in the form that the writer needs.

use apache_avro::Schema;
use apache_avro::schema::{InnerDecimalSchema, RecordSchema, ResolvedSchema, UuidSchema};
use foldhash::HashMap;

#[derive(Debug)]
pub struct AvroSchema {
    pub(super) root: Type,
    pub(super) records: Vec<Record>,
}

#[derive(Debug)]
pub(super) enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    String,
    Bytes(Size),
    Enum(HashMap<String, usize>),
    Array(Box<Type>),
    Map(Box<Type>),
    Union(Vec<Branch>),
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
    /// The name under which Avro's own JSON encoding wraps a value of this branch.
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

impl AvroSchema {
    /// `references` are the schemas that define the names which `text` uses.
    pub fn parse<'a>(
        text: &str,
        references: impl Iterator<Item = &'a str>,
    ) -> Result<Self, String> {
        let (root, references) =
            Schema::parse_str_with_list(text, references).map_err(|error| error.to_string())?;
        let all = references.iter().chain([&root]).collect();
        let resolved = ResolvedSchema::new_with_schemata(all).map_err(|error| error.to_string())?;
        let named = resolved.get_names().iter().map(|(name, &it)| (name.fullname(None), it));
        let mut compiler =
            Compiler { named: named.collect(), indexes: HashMap::default(), found: Vec::new() };
        let (root, mut records) = (compiler.compile(&root)?, Vec::new());
        while let Some(&record) = compiler.found.get(records.len()) {
            records.push(compiler.record(record)?);
        }
        Ok(Self { root, records })
    }
}

struct Compiler<'a> {
    named: HashMap<String, &'a Schema>,
    /// Each record that has been met, and its index by its full name.
    found: Vec<&'a RecordSchema>,
    indexes: HashMap<String, usize>,
}

impl<'a> Compiler<'a> {
    fn compile(&mut self, schema: &'a Schema) -> Result<Type, String> {
        use TimeUnit::{Microseconds, Milliseconds, Nanoseconds};
        Ok(match schema {
            Schema::Null => Type::Null,
            Schema::Boolean => Type::Boolean,
            Schema::Int => Type::Int,
            Schema::Long => Type::Long,
            Schema::Float => Type::Float,
            Schema::Double => Type::Double,
            Schema::String => Type::String,
            Schema::Bytes => Type::Bytes(None),
            Schema::Fixed(fixed) => Type::Bytes(Some(fixed.size)),
            Schema::Enum(it) => Type::Enum(it.symbols.iter().cloned().zip(0..).collect()),
            Schema::Array(array) => Type::Array(self.compile(&array.items)?.into()),
            Schema::Map(map) => Type::Map(self.compile(&map.types)?.into()),
            Schema::Union(union) => {
                let branch =
                    |it| Ok(Branch { name: branch_name(it), avro_type: self.compile(it)? });
                Type::Union(union.variants().iter().map(branch).collect::<Result<_, String>>()?)
            }
            Schema::Record(record) => {
                Type::Record(*self.indexes.entry(record.name.fullname(None)).or_insert_with(|| {
                    self.found.push(record);
                    self.found.len() - 1
                }))
            }
            Schema::Ref { name } => {
                let named = self.named.get(&name.fullname(None));
                return self.compile(named.ok_or_else(|| format!("{name} is not defined"))?);
            }
            Schema::Decimal(it) => Type::Decimal {
                precision: it.precision,
                scale: it.scale,
                size: match &it.inner {
                    InnerDecimalSchema::Bytes => None,
                    InnerDecimalSchema::Fixed(fixed) => Some(fixed.size),
                },
            },
            Schema::BigDecimal => Type::BigDecimal,
            Schema::Uuid(UuidSchema::String) => Type::UuidText,
            Schema::Uuid(UuidSchema::Bytes) => Type::UuidBytes(None),
            Schema::Uuid(UuidSchema::Fixed(fixed)) => Type::UuidBytes(Some(fixed.size)),
            Schema::Date => Type::Date,
            Schema::TimeMillis => Type::Time(Clock::TimeOfDay, Milliseconds),
            Schema::TimeMicros => Type::Time(Clock::TimeOfDay, Microseconds),
            Schema::TimestampMillis => Type::Time(Clock::Utc, Milliseconds),
            Schema::TimestampMicros => Type::Time(Clock::Utc, Microseconds),
            Schema::TimestampNanos => Type::Time(Clock::Utc, Nanoseconds),
            Schema::LocalTimestampMillis => Type::Time(Clock::Local, Milliseconds),
            Schema::LocalTimestampMicros => Type::Time(Clock::Local, Microseconds),
            Schema::LocalTimestampNanos => Type::Time(Clock::Local, Nanoseconds),
            Schema::Duration(_) => Type::Duration,
        })
    }

    fn record(&mut self, schema: &'a RecordSchema) -> Result<Record, String> {
        let mut record = Record::default();
        for field in &schema.fields {
            let (name, default) = (field.name.clone(), field.default.clone());
            record.indexes.insert(name.clone(), record.fields.len());
            record.fields.push(Field { name, avro_type: self.compile(&field.schema)?, default });
        }
        Ok(record)
    }
}

/// A logical type goes by the type that it is stored as.
fn branch_name(schema: &Schema) -> String {
    let unnamed = match schema {
        Schema::Null => "null",
        Schema::Boolean => "boolean",
        Schema::Int | Schema::Date | Schema::TimeMillis => "int",
        Schema::Float => "float",
        Schema::Double => "double",
        Schema::String | Schema::Uuid(UuidSchema::String) => "string",
        Schema::Bytes | Schema::Decimal(_) | Schema::BigDecimal | Schema::Uuid(_) => "bytes",
        Schema::Array(_) => "array",
        Schema::Map(_) => "map",
        _ => "long",
    };
    schema.name().map_or_else(|| unnamed.into(), |name| name.fullname(None))
}
