//! Writes JSON as a Protobuf message. It takes the JSON of Protobuf's own mapping, less the forms that lose something.
//!
//! The same JSON always gives the same bytes, which a key needs for its partition and `verify` for its comparison.
//! prost-reflect's messages keep maps in hash order, so that crate only describes the schema here.

mod imports;
mod scalar;
mod schema;
mod well_known;

use foldhash::HashSet;
use prost_reflect::{Cardinality, FieldDescriptor, Kind, MessageDescriptor};

use self::scalar::{WireType, put_counted, put_key, put_scalar, put_tag};
pub use self::schema::{MessageChoice, ProtobufSchema};
use self::well_known::WellKnown;
use super::limits::Limits;
use super::misfit::{Fit, Misfit, expect_type};
use super::text;
use super::varint::insert_varint;
use crate::source::json::{Json, JsonType};

/// The member that names the message which an `Any` holds.
const TYPE_MEMBER: &str = "@type";

pub(super) fn write(message: &MessageDescriptor, json: Json<'_>, out: &mut Vec<u8>) -> Fit {
    MessageWriter { out, limits: Limits::new(json) }.message(message, json)
}

struct MessageWriter<'a> {
    out: &'a mut Vec<u8>,
    limits: Limits,
}

impl MessageWriter<'_> {
    fn message(&mut self, message: &MessageDescriptor, json: Json<'_>) -> Fit {
        self.limits.enter(json, self.out)?;
        match WellKnown::of(message) {
            None => self.fields(message, json, None)?,
            Some(WellKnown::Timestamp) => well_known::put_timestamp(self.out, json)?,
            Some(WellKnown::Duration) => well_known::put_duration(self.out, json)?,
            Some(WellKnown::FieldMask) => well_known::put_field_mask(self.out, json)?,
            Some(WellKnown::Any) => self.any(message, json)?,
            Some(WellKnown::OneField) => self.numbered_field(message, 1, json)?,
            Some(WellKnown::Value) => {
                let number = match json.json_type() {
                    JsonType::Null => 1,
                    JsonType::Number => 2,
                    JsonType::String => 3,
                    JsonType::Boolean => 4,
                    JsonType::Object => 5,
                    JsonType::Array => 6,
                };
                self.numbered_field(message, number, json)?
            }
        }
        self.limits.leave();
        Ok(())
    }

    /// Writes the fields in the order of their numbers, as Protobuf's own libraries do.
    fn fields(
        &mut self,
        message: &MessageDescriptor,
        json: Json<'_>,
        ignored: Option<&str>,
    ) -> Fit {
        expect_type(json, JsonType::Object)?;
        let mut given = Vec::<(u32, FieldDescriptor, _, _)>::with_capacity(message.fields().len());
        json.for_each_member(|name, value| {
            let field = message.get_field_by_json_name(&name);
            let Some(field) = field.or_else(|| message.get_field_by_name(&name)) else {
                return if ignored == Some(&name) {
                    Ok(())
                } else {
                    Err(Misfit::unknown_member(&name))
                };
            };
            let number = field.number();
            match given.binary_search_by_key(&number, |&(number, ..)| number) {
                Ok(_) => return Err(Misfit::repeated_member(&name)),
                Err(index) => given.insert(index, (number, field, name, value)),
            }
            Ok(())
        })?;
        given.retain(|(_, field, _, value)| !(value.is_null() && is_unset_by_null(field)));
        let mut oneofs = Vec::new();
        for (_, field, name, value) in &given {
            if let Some(oneof) = field.containing_oneof() {
                if oneofs.contains(&oneof) {
                    let problem = format!("is a second member of the oneof {}", oneof.name());
                    return Err(Misfit::new(problem).in_member(name));
                }
                oneofs.push(oneof);
            }
            self.field(field, *value).map_err(|misfit| misfit.in_member(name))?;
        }
        let is_missing = |field: &FieldDescriptor| {
            field.cardinality() == Cardinality::Required
                && given.iter().all(|&(number, ..)| number != field.number())
        };
        match message.fields().find(is_missing) {
            Some(field) => Err(Misfit::new("is missing, and is required").in_member(field.name())),
            None => Ok(()),
        }
    }

    fn numbered_field(&mut self, message: &MessageDescriptor, number: u32, json: Json<'_>) -> Fit {
        let field = message.get_field(number);
        self.field(&field.ok_or_else(|| Misfit::new("is of a redefined well-known type"))?, json)
    }

    fn field(&mut self, field: &FieldDescriptor, json: Json<'_>) -> Fit {
        let (kind, start) = (field.kind(), self.out.len());
        match &kind {
            Kind::Message(entry) if field.is_map() => return self.map(field, entry, json),
            _ if field.is_list() => return self.list(field, &kind, json),
            _ => {}
        }
        let value_start = self.tagged(field, &kind, json)?;
        // A field without presence leaves its default out, and every default is written as zeros.
        if !field.supports_presence() && self.out[value_start..].iter().all(|&byte| byte == 0) {
            self.out.truncate(start);
        }
        Ok(())
    }

    /// Writes one value with its tag, and gives where the value begins.
    fn tagged(&mut self, field: &FieldDescriptor, kind: &Kind, json: Json<'_>) -> Fit<usize> {
        let is_group = field.is_group();
        let wire_type = if is_group { WireType::GroupStart } else { WireType::of(kind) };
        put_tag(self.out, field.number(), wire_type);
        let start = self.out.len();
        match kind {
            Kind::Message(message) if is_group => {
                self.message(message, json)?;
                put_tag(self.out, field.number(), WireType::GroupEnd);
            }
            Kind::Message(message) => self.counted(|this| this.message(message, json))?,
            _ => put_scalar(self.out, kind, json)?,
        }
        Ok(start)
    }

    /// Puts their length before the bytes that `write` adds.
    fn counted(&mut self, write: impl FnOnce(&mut Self) -> Fit) -> Fit {
        let start = self.out.len();
        write(self)?;
        insert_varint(self.out, start, (self.out.len() - start) as u64);
        Ok(())
    }

    fn list(&mut self, field: &FieldDescriptor, kind: &Kind, json: Json<'_>) -> Fit {
        expect_type(json, JsonType::Array)?;
        if !field.is_packed() || json.is_empty_array() {
            return json.for_each_item(|index, item| {
                self.tagged(field, kind, item).map(drop).map_err(|misfit| misfit.in_item(index))
            });
        }
        put_tag(self.out, field.number(), WireType::Counted);
        self.counted(|this| {
            json.for_each_item(|index, item| {
                put_scalar(this.out, kind, item).map_err(|misfit| misfit.in_item(index))
            })
        })
    }

    fn map(&mut self, field: &FieldDescriptor, entry: &MessageDescriptor, json: Json<'_>) -> Fit {
        expect_type(json, JsonType::Object)?;
        let (key_kind, value_field) =
            (entry.map_entry_key_field().kind(), entry.map_entry_value_field());
        // The keys are compared once they are encoded, since "1" and "1.0" are the same number.
        let mut keys = HashSet::default();
        json.for_each_member(|name, value| {
            put_tag(self.out, field.number(), WireType::Counted);
            let written = self.counted(|this| {
                let start = this.out.len();
                put_key(this.out, &key_kind, &name)?;
                if !keys.insert(this.out[start..].to_vec()) {
                    return Err(Misfit::new("is given twice"));
                }
                this.tagged(&value_field, &value_field.kind(), value).map(drop)
            });
            written.map_err(|misfit| misfit.in_member(&name))
        })
    }

    fn any(&mut self, any: &MessageDescriptor, json: Json<'_>) -> Fit {
        expect_type(json, JsonType::Object)?;
        let in_type = |misfit: Misfit| misfit.in_member(TYPE_MEMBER);
        let url = json.child(TYPE_MEMBER).ok_or_else(|| Misfit::new("is missing"));
        let url = url.and_then(text::string).map_err(in_type)?;
        let name = url.rsplit_once('/').map_or("", |(_, name)| name);
        let message = (any.parent_pool().get_message_by_name(name))
            .ok_or_else(|| in_type(Misfit::new("names no message of the schema")))?;
        put_tag(self.out, 1, WireType::Counted);
        put_counted(self.out, url.as_bytes());
        put_tag(self.out, 2, WireType::Counted);
        self.counted(|this| match WellKnown::of(&message) {
            None => this.fields(&message, json, Some(TYPE_MEMBER)),
            Some(_) => {
                json.for_each_member(|name, _| match &*name {
                    TYPE_MEMBER | "value" => Ok(()),
                    other => Err(Misfit::unknown_member(other)),
                })?;
                let value = json.child("value").unwrap_or(Json::NULL);
                this.message(&message, value).map_err(|misfit| misfit.in_member("value"))
            }
        })
    }
}

/// A field without presence would give a consumer its default in place of the null. Two types hold a null themselves.
fn is_unset_by_null(field: &FieldDescriptor) -> bool {
    field.supports_presence()
        && match field.kind() {
            Kind::Message(message) => WellKnown::of(&message) != Some(WellKnown::Value),
            Kind::Enum(values) => values.full_name() != "google.protobuf.NullValue",
            _ => true,
        }
}
