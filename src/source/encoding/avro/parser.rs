//! Parses the JSON of an Avro schema. The registry has accepted the schema, so this refuses only what the writer could
//! not follow, and is as lenient as Java about names and defaults.

use std::sync::Arc;

use foldhash::HashMap;
use serde_json::Value;

use super::schema::{AvroSchema, Branch, Clock, Field, Record, Size, TimeUnit, Type};

type Result<T> = std::result::Result<T, String>;

impl AvroSchema {
    /// `references` are the schemas that define the names which `text` uses. Each comes before those that use it.
    pub fn parse<'a>(text: &str, mut references: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut parser = Parser::default();
        references.try_for_each(|text| parser.document(text).map(drop))?;
        Ok(Self { root: parser.document(text)?, records: parser.records })
    }
}

#[derive(Default)]
struct Parser {
    records: Vec<Record>,
    /// Two references may both define a name. It then stands for the first definition.
    named: HashMap<String, Type>,
}

impl Parser {
    /// serde_json limits the depth of the JSON, and with it the recursion here.
    fn document(&mut self, text: &str) -> Result<Type> {
        let schema = serde_json::from_str(text).map_err(|error| error.to_string())?;
        Ok(self.schema(&schema, "")?.avro_type)
    }

    fn schema(&mut self, schema: &Value, namespace: &str) -> Result<Branch> {
        let (name, avro_type) = match schema {
            Value::String(name) => return self.by_name(name, namespace),
            Value::Array(branches) => ("union".into(), self.union(branches, namespace)?),
            _ => match member(schema, "type")?.as_str() {
                Some("array") => {
                    ("array".into(), Type::Array(self.inner(schema, "items", namespace)?))
                }
                Some("map") => ("map".into(), Type::Map(self.inner(schema, "values", namespace)?)),
                Some(kind @ ("record" | "error" | "enum" | "fixed")) => {
                    let name = full_name(
                        text(schema, "name")?,
                        schema["namespace"].as_str().unwrap_or(namespace),
                    );
                    let avro_type = match kind {
                        "enum" => symbols(schema),
                        "fixed" => size(schema).and_then(|size| logical(schema, Type::Bytes(size))),
                        _ => self.record(schema, &name),
                    };
                    let avro_type = avro_type.map_err(|problem| format!("in {name}: {problem}"))?;
                    self.named.entry(name.clone()).or_insert_with(|| avro_type.clone());
                    (name, avro_type)
                }
                _ => {
                    let Branch { name, avro_type } = self.schema(&schema["type"], namespace)?;
                    (name, logical(schema, avro_type)?)
                }
            },
        };
        Ok(Branch { name, avro_type })
    }

    fn inner(&mut self, schema: &Value, name: &str, namespace: &str) -> Result<Arc<Type>> {
        Ok(self.schema(member(schema, name)?, namespace)?.avro_type.into())
    }

    fn by_name(&self, name: &str, namespace: &str) -> Result<Branch> {
        let avro_type = match name {
            "null" => Type::Null,
            "boolean" => Type::Boolean,
            "int" => Type::Int,
            "long" => Type::Long,
            "float" => Type::Float,
            "double" => Type::Double,
            "string" => Type::String,
            "bytes" => Type::Bytes(None),
            _ => {
                let find = |namespace| self.named.get_key_value(&full_name(name, namespace));
                let (name, avro_type) = (find(namespace).or_else(|| find("")))
                    .ok_or_else(|| format!("the type {name:?} is not defined"))?;
                return Ok(Branch { name: name.clone(), avro_type: avro_type.clone() });
            }
        };
        Ok(Branch { name: name.into(), avro_type })
    }

    fn union(&mut self, branches: &[Value], namespace: &str) -> Result<Type> {
        let branch = |schema| match self.schema(schema, namespace)? {
            Branch { avro_type: Type::Union(_), .. } => {
                Err("a union is a branch of another".into())
            }
            branch => Ok(branch),
        };
        branches.iter().map(branch).collect::<Result<_>>().map(Type::Union)
    }

    fn record(&mut self, schema: &Value, name: &str) -> Result<Type> {
        // The name is defined first, since the fields may use it.
        let (index, mut record) = (self.records.len(), Record::default());
        self.records.push(Record::default());
        self.named.entry(name.into()).or_insert(Type::Record(index));
        let namespace = name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
        for field in list(schema, "fields")? {
            let (name, default) = (text(field, "name")?.to_owned(), field.get("default").cloned());
            if record.indexes.insert(name.clone(), record.fields.len()).is_some() {
                return Err(format!("two fields are named {name:?}"));
            }
            let avro_type = self.schema(member(field, "type")?, namespace)?.avro_type;
            record.fields.push(Field { name, avro_type, default });
        }
        self.records[index] = record;
        Ok(Type::Record(index))
    }
}

/// As the specification asks, a logical type that is unknown, or is on the wrong type, leaves that type as it is.
fn logical(schema: &Value, stored: Type) -> Result<Type> {
    use TimeUnit::{Microseconds, Milliseconds, Nanoseconds};
    Ok(match (schema["logicalType"].as_str().unwrap_or_default(), stored) {
        ("decimal", Type::Bytes(size)) => decimal(schema, size)?,
        ("big-decimal", Type::Bytes(None)) => Type::BigDecimal,
        ("uuid", Type::String) => Type::UuidText,
        ("uuid", Type::Bytes(size)) => Type::UuidBytes(size),
        ("duration", Type::Bytes(Some(12))) => Type::Duration,
        ("date", Type::Int) => Type::Date,
        ("time-millis", Type::Int) => Type::Time(Clock::TimeOfDay, Milliseconds),
        ("time-micros", Type::Long) => Type::Time(Clock::TimeOfDay, Microseconds),
        ("timestamp-millis", Type::Long) => Type::Time(Clock::Utc, Milliseconds),
        ("timestamp-micros", Type::Long) => Type::Time(Clock::Utc, Microseconds),
        ("timestamp-nanos", Type::Long) => Type::Time(Clock::Utc, Nanoseconds),
        ("local-timestamp-millis", Type::Long) => Type::Time(Clock::Local, Milliseconds),
        ("local-timestamp-micros", Type::Long) => Type::Time(Clock::Local, Microseconds),
        ("local-timestamp-nanos", Type::Long) => Type::Time(Clock::Local, Nanoseconds),
        (_, stored) => stored,
    })
}

/// A faulty decimal is not left as bytes, because "1234" would then be read as base64.
fn decimal(schema: &Value, size: Size) -> Result<Type> {
    match (count(&schema["precision"]), schema.get("scale").map_or(Some(0), count)) {
        (Some(precision @ 1..), Some(scale)) if scale <= precision => {
            Ok(Type::Decimal { precision, scale, size })
        }
        _ => Err("a decimal needs a precision from 1, and a scale from 0 to its precision".into()),
    }
}

fn symbols(schema: &Value) -> Result<Type> {
    let symbol = |(index, symbol): (usize, &Value)| Some((symbol.as_str()?.into(), index));
    let symbols = list(schema, "symbols")?.iter().enumerate().map(symbol).collect::<Option<_>>();
    Ok(Type::Enum(Arc::new(symbols.ok_or("a symbol is not a string")?)))
}

fn size(schema: &Value) -> Result<Size> {
    count(&schema["size"]).map(Some).ok_or_else(|| "\"size\" is not a whole number".into())
}

fn full_name(name: &str, namespace: &str) -> String {
    match name.contains('.') || namespace.is_empty() {
        true => name.trim_start_matches('.').into(),
        false => format!("{namespace}.{name}"),
    }
}

fn member<'a>(schema: &'a Value, name: &str) -> Result<&'a Value> {
    schema.get(name).ok_or_else(|| format!("{name:?} is missing"))
}

fn text<'a>(schema: &'a Value, name: &str) -> Result<&'a str> {
    member(schema, name)?.as_str().ok_or_else(|| format!("{name:?} is not a string"))
}

fn list<'a>(schema: &'a Value, name: &str) -> Result<&'a Vec<Value>> {
    member(schema, name)?.as_array().ok_or_else(|| format!("{name:?} is not an array"))
}

fn count(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}
