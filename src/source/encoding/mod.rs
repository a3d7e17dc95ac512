//! Encodes JSON against a registered schema, in Confluent's wire format: a zero byte, the schema's id in four bytes,
//! for Protobuf the indexes of the message, and then the body. Nothing here does I/O. `registry` fetches the schemas.
//!
//! # Why a conversion is exact
//!
//! Each writer walks the JSON's own text, and every member must find its place in the schema. `number` converts
//! from the digits, and `text` refuses a time that is finer than its type. Whatever cannot be kept is a [`Misfit`].

mod avro;
mod json_schema;
mod key;
mod limits;
mod misfit;
mod number;
mod protobuf;
#[cfg(test)]
mod tests;
mod text;
mod varint;

use std::sync::Arc;

use prost_reflect::MessageDescriptor;

use self::avro::AvroSchema;
use self::json_schema::JsonSchema;
pub use self::key::canonical_key;
pub use self::misfit::Misfit;
pub use self::protobuf::MessageChoice;
use self::protobuf::ProtobufSchema;
use self::varint::{put_zigzag, take_count};
use super::json::Json;

const MAGIC_BYTE: u8 = 0;
/// How deep in other messages a Protobuf message may be declared.
const MOST_INDEXES: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
pub enum SchemaFormat {
    Avro,
    Protobuf,
    #[strum(to_string = "JSON Schema")]
    JsonSchema,
}

/// A schema as the registry has it.
#[derive(Clone, Debug)]
pub struct SchemaText {
    pub id: u32,
    pub format: SchemaFormat,
    pub text: String,
    /// The name and the text of each schema that it refers to, at any depth. Each comes before those that use it.
    pub references: Vec<(String, String)>,
}

impl SchemaText {
    pub fn bytes(&self) -> usize {
        self.text.len() + self.references.iter().map(|(_, text)| text.len()).sum::<usize>()
    }
}

/// A compiled schema. Its clones share it.
#[derive(Clone, Debug)]
pub struct Schema {
    id: u32,
    compiled: Compiled<Arc<ProtobufSchema>>,
}

#[derive(Clone, Debug)]
enum Compiled<P> {
    Avro(Arc<AvroSchema>),
    Protobuf(P),
    JsonSchema(Arc<JsonSchema>),
}

impl Schema {
    pub fn compile(
        SchemaText { id, format, text, references }: &SchemaText,
    ) -> Result<Self, String> {
        let compiled = match format {
            SchemaFormat::Avro => {
                let references = references.iter().map(|(_, text)| text.as_str());
                Compiled::Avro(AvroSchema::parse(text, references)?.into())
            }
            SchemaFormat::Protobuf => {
                Compiled::Protobuf(ProtobufSchema::parse(text, references)?.into())
            }
            SchemaFormat::JsonSchema => {
                Compiled::JsonSchema(JsonSchema::parse(text, references)?.into())
            }
        };
        Ok(Self { id: *id, compiled })
    }

    pub fn serializer(&self, message: MessageChoice<'_>) -> Result<Serializer, String> {
        let (compiled, indexes) = match &self.compiled {
            Compiled::Avro(schema) => (Compiled::Avro(Arc::clone(schema)), Vec::new()),
            Compiled::JsonSchema(schema) => (Compiled::JsonSchema(Arc::clone(schema)), Vec::new()),
            Compiled::Protobuf(schema) => {
                let (message, indexes) = schema.message(message)?;
                (Compiled::Protobuf(message), indexes)
            }
        };
        Ok(Serializer { header: WireHeader { schema_id: self.id, indexes }, compiled })
    }
}

/// Writes the keys or the values of one schema.
#[derive(Clone, Debug)]
pub struct Serializer {
    header: WireHeader,
    compiled: Compiled<MessageDescriptor>,
}

impl Serializer {
    /// Appends to `out`, also if it fails.
    pub fn write(&self, json: &[u8], out: &mut Vec<u8>) -> Result<(), Misfit> {
        self.header.write(out);
        match &self.compiled {
            Compiled::Avro(schema) => avro::write(schema, Json::parse(json)?, out),
            Compiled::Protobuf(message) => protobuf::write(message, Json::parse(json)?, out),
            Compiled::JsonSchema(schema) => schema.check(json).map(|()| out.extend(json)),
        }
    }
}

/// What comes before the body.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WireHeader {
    pub schema_id: u32,
    /// It is empty unless the format is Protobuf.
    pub indexes: Vec<usize>,
}

impl WireHeader {
    /// Gives `None` for bytes that are not in the wire format.
    pub fn read(bytes: &[u8], format: SchemaFormat) -> Option<Self> {
        let (id, mut rest) = bytes.strip_prefix(&[MAGIC_BYTE])?.split_first_chunk()?;
        let indexes = match (format == SchemaFormat::Protobuf).then(|| take_count(&mut rest)) {
            None => Vec::new(),
            Some(Some(0)) => vec![0],
            Some(count) => {
                let count = count.filter(|&count| count <= MOST_INDEXES)?;
                (0..count).map(|_| take_count(&mut rest)).collect::<Option<_>>()?
            }
        };
        Some(Self { schema_id: u32::from_be_bytes(*id), indexes })
    }

    pub fn schema_id_of(bytes: &[u8]) -> Option<u32> {
        Self::read(bytes, SchemaFormat::Avro).map(|header| header.schema_id)
    }

    fn write(&self, out: &mut Vec<u8>) {
        out.push(MAGIC_BYTE);
        out.extend(self.schema_id.to_be_bytes());
        match self.indexes[..] {
            [] => {}
            // The first message is the usual one, and has a short form.
            [0] => out.push(0),
            _ => {
                put_zigzag(out, self.indexes.len() as i64);
                self.indexes.iter().for_each(|&index| put_zigzag(out, index as i64));
            }
        }
    }
}
