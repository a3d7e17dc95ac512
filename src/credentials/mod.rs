//! Where passwords and tokens come from, and how they stay fresh.
//!
//! - **Sources.** A `secret` comes from a file, from a `command`, from an `oidc` issuer, or from `aws`.
//! - **Staying fresh.** `reloaded` makes a value again when one of its files changes, and `renewal` fetches a
//!   new token before the last one expires.
//!
//! Commands and HTTP requests run on the `background` thread, and never on the stream's loop. A source that is down
//! gives a transient error, and a source that refuses gives an error of the class `Login`. No error holds a secret.

mod aws;
mod background;
mod command;
pub mod http;
mod oidc;
mod reloaded;
mod renewal;
mod secret;
mod source;

pub use aws::{Aws, AwsIdentity};
pub use background::{in_background, spawn_detached, wait_in_background};
pub use command::SecretCommand;
pub use http::TrustedRoots;
pub use oidc::OidcClient;
pub use reloaded::{ReadFiles, Reloaded};
pub use renewal::{RenewedToken, TokenUser};
pub use secret::{TIME_LIMIT, Token, password_in, secret_file};
pub use source::TokenSource;
