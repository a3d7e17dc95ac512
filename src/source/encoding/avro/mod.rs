//! Writes JSON as an Avro datum. docs/schemas.md lists the JSON that each type takes.
//!
//! The apache-avro crate is not used. Its conversion of JSON drops unknown members, misreads decimals and takes the
//! first branch of a union that half fits, and its parser refuses schemas that Java and the registries accept.

mod default;
mod parser;
mod scalar;
mod schema;

use foldhash::HashSet;

use self::default::put_default;
use self::scalar::put_bytes;
pub use self::schema::AvroSchema;
use self::schema::{Branch, Record, Type};
use super::limits::Limits;
use super::misfit::{Fit, Misfit, expect_type};
use super::number::{float, integer};
use super::text;
use super::varint::{insert_varint, put_zigzag, zigzag};
use crate::source::json::{Json, JsonType};

pub(super) fn write(schema: &AvroSchema, json: Json<'_>, out: &mut Vec<u8>) -> Fit {
    DatumWriter { schema, out, limits: Limits::new(json) }.value(&schema.root, json)
}

struct DatumWriter<'a> {
    schema: &'a AvroSchema,
    out: &'a mut Vec<u8>,
    limits: Limits,
}

impl DatumWriter<'_> {
    fn value(&mut self, avro_type: &Type, json: Json<'_>) -> Fit {
        let out = &mut *self.out;
        match *avro_type {
            Type::Null => expect_type(json, JsonType::Null)?,
            Type::Boolean => out.push(text::boolean(json)?.into()),
            Type::Int => put_zigzag(out, integer::<i32>(json, "an int")?.into()),
            Type::Long => put_zigzag(out, integer(json, "a long")?),
            Type::Float => out.extend(float::<f32>(json)?.to_le_bytes()),
            Type::Double => out.extend(float::<f64>(json)?.to_le_bytes()),
            Type::String => put_bytes(out, text::string(json)?.as_bytes(), None)?,
            Type::Bytes(size) => put_bytes(out, &text::bytes(json)?, size)?,
            Type::Decimal { precision, scale, size } => {
                scalar::put_decimal(out, json, (precision, scale), size)?
            }
            Type::BigDecimal => scalar::put_big_decimal(out, json)?,
            Type::UuidText => {
                text::uuid(json)?;
                put_bytes(out, json.unquoted()?.as_bytes(), None)?
            }
            Type::UuidBytes(size) => put_bytes(out, &text::uuid(json)?, size)?,
            Type::Date => put_zigzag(out, scalar::days(json)?.into()),
            Type::Time(clock, unit) => put_zigzag(out, scalar::time(json, clock, unit)?),
            Type::Duration => scalar::put_duration(out, json)?,
            Type::Enum(ref symbols) => {
                let unknown = || Misfit::new("is not a symbol of its enum");
                put_zigzag(out, *symbols.get(&*text::string(json)?).ok_or_else(unknown)? as i64)
            }
            Type::Union(ref branches) => self.union(branches, json)?,
            Type::Array(ref items) => self.nested(json, |this| this.array(items, json))?,
            Type::Map(ref values) => self.nested(json, |this| this.map(values, json))?,
            Type::Record(index) => {
                let record = &self.schema.records[index];
                self.nested(json, |this| this.record(record, json))?
            }
        }
        Ok(())
    }

    fn nested(&mut self, json: Json<'_>, write: impl FnOnce(&mut Self) -> Fit) -> Fit {
        self.limits.enter(json, self.out)?;
        let written = write(self);
        self.limits.leave();
        written
    }

    fn record(&mut self, record: &Record, json: Json<'_>) -> Fit {
        expect_type(json, JsonType::Object)?;
        let mut values = vec![None; record.fields.len()];
        json.for_each_member(|name, value| {
            let index = *record.indexes.get(&*name).ok_or_else(|| Misfit::unknown_member(&name))?;
            values[index].replace(value).map_or(Ok(()), |_| Err(Misfit::repeated_member(&name)))
        })?;
        for (field, value) in record.fields.iter().zip(values) {
            let written = match (value, &field.default) {
                (Some(value), _) => self.value(&field.avro_type, value),
                (None, None) => Err(Misfit::new("is missing, and the schema gives it no default")),
                (None, Some(default)) => {
                    put_default(self.out, self.schema, &field.avro_type, default, 0).ok_or_else(
                        || Misfit::new("is missing, and its default is not of its type"),
                    )
                }
            };
            written.map_err(|misfit| misfit.in_member(&field.name))?;
        }
        Ok(())
    }

    fn array(&mut self, item_type: &Type, json: Json<'_>) -> Fit {
        expect_type(json, JsonType::Array)?;
        let (start, mut count) = (self.out.len(), 0);
        json.for_each_item(|index, item| {
            count += 1;
            self.value(item_type, item).map_err(|misfit| misfit.in_item(index))
        })?;
        self.end_block(start, count);
        Ok(())
    }

    fn map(&mut self, value_type: &Type, json: Json<'_>) -> Fit {
        expect_type(json, JsonType::Object)?;
        let (start, mut keys) = (self.out.len(), HashSet::default());
        json.for_each_member(|key, value| {
            put_bytes(self.out, key.as_bytes(), None)?;
            self.value(value_type, value).map_err(|misfit| misfit.in_member(&key))?;
            keys.replace(key).map_or(Ok(()), |key| Err(Misfit::repeated_member(&key)))
        })?;
        self.end_block(start, keys.len());
        Ok(())
    }

    fn end_block(&mut self, start: usize, count: usize) {
        if count > 0 {
            insert_varint(self.out, start, zigzag(count as i64));
        }
        self.out.push(0);
    }

    /// Exactly one branch must fit, unless the value has a branch that is plainly its own.
    fn union(&mut self, branches: &[Branch], json: Json<'_>) -> Fit {
        let start = self.out.len();
        for (index, Branch { avro_type, .. }) in branches.iter().enumerate() {
            if is_plain_branch(avro_type, json.json_type()) {
                match self.branch(branches, index, json) {
                    Ok(()) => return Ok(()),
                    Err(_) => self.out.truncate(start),
                }
            }
        }
        let bare = (0..branches.len()).map(|index| (index, json));
        let bare = bare.filter(|&(index, _)| !matches!(branches[index].avro_type, Type::Null));
        let (mut chosen, mut nearest) = (None::<usize>, None::<Misfit>);
        for (index, value) in bare.chain(named_branch(branches, json)) {
            let end = self.out.len();
            match (self.branch(branches, index, value), chosen) {
                (Ok(()), None) => chosen = Some(index),
                (Ok(()), Some(other)) => {
                    let (one, other) = (&branches[other].name, &branches[index].name);
                    return Err(Misfit::new(format!(
                        "fits both {one} and {other}; name its branch, as in {{{one:?}: …}}"
                    )));
                }
                (Err(misfit), _) if self.limits.is_exceeded() => return Err(misfit),
                (Err(mut misfit), _) => {
                    self.out.truncate(end);
                    if value.text().len() < json.text().len() {
                        misfit = misfit.in_member(&branches[index].name);
                    }
                    if nearest.as_ref().is_none_or(|nearest| nearest.depth() < misfit.depth()) {
                        nearest = Some(misfit);
                    }
                }
            }
        }
        let choices = branches.iter().filter(|branch| !matches!(branch.avro_type, Type::Null));
        match (chosen, nearest) {
            (Some(_), _) => Ok(()),
            (None, Some(nearest)) if nearest.depth() > 0 || choices.count() == 1 => Err(nearest),
            (None, _) => Err(Misfit::new("fits no branch of its union")),
        }
    }

    fn branch(&mut self, branches: &[Branch], index: usize, json: Json<'_>) -> Fit {
        put_zigzag(self.out, index as i64);
        self.value(&branches[index].avro_type, json)
    }
}

/// Whether a consumer would get the same null, string or number from this branch, if it fits.
fn is_plain_branch(avro_type: &Type, json_type: JsonType) -> bool {
    matches!(
        (avro_type, json_type),
        (Type::Null, JsonType::Null)
            | (Type::String, JsonType::String)
            | (Type::Int | Type::Long | Type::Float | Type::Double, JsonType::Number)
    )
}

/// The branch and its value, if the JSON is an object whose only member is named as a branch.
fn named_branch<'a>(branches: &[Branch], json: Json<'a>) -> Option<(usize, Json<'a>)> {
    let mut named = None;
    let only_member = json.for_each_member(|name, value| {
        let index = branches.iter().position(|branch| branch.name == name);
        match (index, named) {
            (Some(index), None) => named = Some((index, value)),
            _ => return Err(Misfit::new(String::new())),
        }
        Ok(())
    });
    only_member.ok().and(named)
}
