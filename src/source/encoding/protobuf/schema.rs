//! Compiles a Protobuf schema from memory, and finds the message that a record is to be.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost_reflect::{FileDescriptor, MessageDescriptor};
use protox::file::{File, FileResolver, GoogleFileResolver};

use super::imports;

/// The registry gives the schema itself no name.
const ROOT: &str = "schema-of-the-subject.proto";

/// Says which of a Protobuf schema's messages is meant. The other formats have only one type.
#[derive(Clone, Copy, Debug)]
pub enum MessageChoice<'a> {
    /// The name may leave out the package.
    Named(&'a str),
    /// The message whose full name ends this subject, or else the first message.
    BySubject(&'a str),
    /// The indexes that a record in the wire format has.
    Path(&'a [usize]),
}

#[derive(Debug)]
pub struct ProtobufSchema(FileDescriptor);

impl ProtobufSchema {
    /// Each reference has the name under which it is imported, and its text.
    pub fn parse(text: &str, references: &[(String, String)]) -> Result<Self, String> {
        let files = references.iter().cloned().chain([(ROOT.into(), text.into())]).collect();
        let mut compiler = protox::Compiler::with_file_resolver(Files(files));
        compiler.open_file(ROOT).map_err(|error| error.to_string())?;
        let file = compiler.descriptor_pool().get_file_by_name(ROOT);
        file.map(Self).ok_or_else(|| "it has no file".into())
    }

    /// Also gives the message's index in the file, and in each message that it is nested in.
    pub fn message(
        &self,
        choice: MessageChoice<'_>,
    ) -> Result<(MessageDescriptor, Vec<usize>), String> {
        let in_file = |message: &MessageDescriptor| message.parent_file() == self.0;
        let mut all = self.0.parent_pool().all_messages().filter(in_file);
        let found = match choice {
            MessageChoice::Named(name) => {
                let in_package = format!("{}.{name}", self.0.package_name());
                all.find(|message| [name, &in_package].contains(&message.full_name()))
                    .ok_or_else(|| format!("it has no message {name:?}"))?
            }
            MessageChoice::BySubject(subject) => {
                let is_named = |message: &MessageDescriptor| {
                    let before = subject.strip_suffix(message.full_name());
                    before.is_some_and(|before| before.is_empty() || before.ends_with('-'))
                };
                all.find(is_named).or(self.0.messages().next()).ok_or("it has no message")?
            }
            MessageChoice::Path(path) => all
                .find(|message| path_of(message) == path)
                .ok_or_else(|| format!("it has no message at the indexes {path:?}"))?,
        };
        let path = path_of(&found);
        Ok((found, path))
    }
}

/// A descriptor's own path has the number of a field before each index.
fn path_of(message: &MessageDescriptor) -> Vec<usize> {
    message.path().iter().skip(1).step_by(2).map(|&index| index as usize).collect()
}

struct Files(Vec<(String, String)>);

impl FileResolver for Files {
    fn resolve_path(&self, path: &std::path::Path) -> Option<String> {
        path.to_str().map(String::from)
    }

    /// The registry has a schema as source or as a descriptor in base64, whichever was registered.
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        // Some serializers register Google's files too, in a version that the compiler need not understand.
        if let Ok(file) = GoogleFileResolver::new().open_file(name) {
            return Ok(file);
        }
        let registered = self.0.iter().find(|(known, _)| known == name).map(|(_, it)| it.clone());
        let text = registered.or_else(|| imports::source(name));
        let text = text.ok_or_else(|| protox::Error::file_not_found(name))?;
        let Ok(bytes) = BASE64_STANDARD.decode(text.trim()) else {
            return File::from_source(name, &text);
        };
        let file = File::decode_file_descriptor_proto(&bytes[..]).map_err(protox::Error::new)?;
        let mut descriptor = file.file_descriptor_proto().clone();
        descriptor.name = Some(name.into());
        Ok(File::from_file_descriptor_proto(descriptor))
    }
}
