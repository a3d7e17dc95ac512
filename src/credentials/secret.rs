//! Finds the password or token in what a file holds or a command has printed.

use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use secrecy::{ExposeSecret, SecretString};

use super::reloaded::{ReadFiles, Reloaded};
use crate::model::error::{Class, Error, Result};
use crate::model::text_file;

/// How long a command or AWS's chain of credentials may take.
pub const TIME_LIMIT: Duration = Duration::from_secs(20);

/// An OAUTHBEARER token.
#[derive(Clone)]
pub struct Token {
    pub text: SecretString,
    /// It is unknown for a token that is no JWT, unless its issuer has said.
    pub expires_at: Option<SystemTime>,
}

impl Token {
    /// `origin` names the file, command or issuer, for a message.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        let text = password_in(text.trim(), origin)?;
        if !text.expose_secret().bytes().all(|byte| byte.is_ascii_graphic()) {
            let cause =
                format!("the token from {origin} has a space, or a character that is not ASCII");
            return Err(Error::new(Class::Login, cause)
                .next("give the token alone, without a word such as Bearer before it"));
        }
        Ok(Self { expires_at: jwt_expiry(text.expose_secret()), text })
    }

    /// How long the token is still valid. It is zero once it has expired.
    pub fn time_left(&self) -> Option<Duration> {
        self.expires_at.map(|at| at.duration_since(SystemTime::now()).unwrap_or_default())
    }

    pub(super) fn has_expired(&self) -> bool {
        self.time_left() == Some(Duration::ZERO)
    }
}

/// The one line of `text`. Spaces are kept, because a password may begin or end with one.
pub fn password_in(text: &str, origin: &str) -> Result<SecretString> {
    match text.trim_matches(['\r', '\n']) {
        // Its writer may not have finished yet.
        "" => Err(Error::transient(format!("{origin} gives an empty secret"))),
        lines if lines.contains(['\r', '\n', '\0']) => {
            Err(Error::new(Class::Login, format!("{origin} gives more than one line of text"))
                .next("give the secret alone, on one line and in UTF-8"))
        }
        line => Ok(line.into()),
    }
}

/// The secret that a file holds, on its one line.
pub fn secret_file(path: PathBuf) -> Result<Reloaded<SecretString>> {
    Reloaded::new(move |files: &mut ReadFiles| {
        files.add(&path);
        let secret = password_in(&text_file::read(&path)?, &path.display().to_string());
        secret.map_err(|error| Error { class: Class::Usage, ..error })
    })
}

/// The `exp` claim. The signature is not checked, because that is the broker's job.
fn jwt_expiry(token: &str) -> Option<SystemTime> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('='));
    let claims: serde_json::Value = serde_json::from_slice(&claims.ok()?).ok()?;
    after(UNIX_EPOCH, claims["exp"].as_f64()?)
}

/// Gives `None` for a time that cannot be printed, which is one after the year 9999.
pub(super) fn after(start: SystemTime, seconds: f64) -> Option<SystemTime> {
    let end = start.checked_add(Duration::try_from_secs_f64(seconds).ok()?)?;
    (end < UNIX_EPOCH + Duration::from_secs(253_402_300_800)).then_some(end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jwt_says_when_it_expires_and_any_other_token_does_not() {
        let expiry = |token: &str| Token::parse(token, "").unwrap().expires_at;
        let jwt = |claims: &str| format!(" e30.{}.c2ln\r\n", BASE64_URL_SAFE_NO_PAD.encode(claims));
        let at = |millis| Some(UNIX_EPOCH + Duration::from_millis(millis));
        assert_eq!(expiry(&jwt(r#"{"exp":1800000000}"#)), at(1_800_000_000_000));
        assert_eq!(expiry(&jwt(r#"{"exp":1.5}"#)), at(1_500));
        for claims in ["{}", r#"{"exp":-1}"#, r#"{"exp":1e300}"#, r#"{"exp":1e12}"#, "[]", "x"] {
            assert_eq!(expiry(&jwt(claims)), None, "{claims}");
        }
        assert_eq!(expiry("ya29.a0Af"), None);
    }

    #[test]
    fn a_secret_is_one_line_and_is_not_repeated_when_it_is_refused() {
        assert_eq!(password_in("\n a b \r\n\r\n", "").unwrap().expose_secret(), " a b ");
        assert_eq!(password_in("\r\n", "").unwrap_err().class, Class::Transient);
        for text in ["Bearer hunter2", "{\n\"token\":\"hunter2\"\n}", "h\0u\0n\0", "hunter2é"] {
            let error = Token::parse(text, "the file").err().expect(text);
            assert!(error.class == Class::Login && !error.to_string().contains("hunter2"));
        }
    }
}
