//! Gets schemas from a registry that has Confluent's API, and encodes events with them. It never registers one.
//!
//! `encoder` is what the stream and the commands use. It keeps compiled schemas in a `cache`, and asks the `client`
//! for those that it lacks. `login` has the secrets and certificates for that, and `answer` reads the registry's JSON.

mod answer;
mod cache;
mod client;
mod encoder;
mod login;

pub use answer::NoSchema;
pub use encoder::{AwaitedSchema, Encoder};
pub use login::{LoginMethod, LoginSecret, RegistryLogin, TlsFiles};
