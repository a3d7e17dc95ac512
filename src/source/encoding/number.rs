//! Converts JSON numbers from their digits, so that nothing is rounded on the way.

use std::fmt::LowerExp;
use std::str::FromStr;

use num_bigint::BigInt;

use super::misfit::{Fit, Misfit};
use crate::source::json::{Json, JsonType};

/// The most digits of any number that is converted.
const MAX_DIGITS: usize = 10_000;

/// A decimal number, which is `digits` times ten to the power of `exponent`.
#[derive(Debug)]
pub(super) struct Decimal {
    is_negative: bool,
    /// It has no zero at either end, and so is empty for zero.
    digits: String,
    exponent: i64,
    /// How many places the text has after the point, once its exponent is applied.
    pub written_scale: i64,
}

impl Decimal {
    /// Takes a number, or a string that holds one.
    pub fn read(json: Json<'_>) -> Fit<Self> {
        match json.json_type() {
            JsonType::Number => Self::parse(json.text())
                .ok_or_else(|| Misfit::new("has too many digits, or too large an exponent")),
            JsonType::String => Self::parse(&json.unquoted()?)
                .ok_or_else(|| Misfit::new("is a string that holds no number, such as 12.5")),
            _ => Err(Misfit::wrong_type(json, "a number")),
        }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
        if whole.is_empty() || text.len() > MAX_DIGITS || !is_digits(whole) || !is_digits(fraction)
        {
            return None;
        }
        let written_scale = fraction.len() as i64 - i64::from(exponent.parse::<i32>().ok()?);
        let all = [whole, fraction].concat();
        let kept = all.trim_end_matches('0');
        let digits = kept.trim_start_matches('0').to_owned();
        let zeros = (all.len() - kept.len()) as i64;
        let exponent = if digits.is_empty() { 0 } else { zeros - written_scale };
        Some(Self { is_negative: text.starts_with('-'), digits, exponent, written_scale })
    }

    /// The number times ten to the power of `scale`, which must be whole and have at most `precision` digits.
    pub fn unscaled(&self, scale: i64, precision: usize) -> Fit<BigInt> {
        if self.digits.is_empty() {
            return Ok(BigInt::ZERO);
        }
        let Ok(zeros) = usize::try_from(self.exponent + scale) else {
            return Err(Misfit::new(match scale {
                0 => "is not a whole number".into(),
                _ => format!("has more than {scale} decimal places"),
            }));
        };
        let precision = precision.min(MAX_DIGITS);
        if self.digits.len() + zeros > precision {
            return Err(Misfit::new(format!("needs more than {precision} digits")));
        }
        let sign = if self.is_negative { "-" } else { "" };
        let text = format!("{sign}{}{}", self.digits, "0".repeat(zeros));
        text.parse().map_err(|_| Misfit::new("is not a decimal number"))
    }

    fn has_same_size(&self, text: &str) -> bool {
        Self::parse(text).is_some_and(|it| it.digits == self.digits && it.exponent == self.exponent)
    }
}

/// Takes a whole number, or a string that holds one in its plainest form, so that two strings are never the same key.
/// `type_name` is for the message.
pub(super) fn integer<T: FromStr + TryFrom<BigInt>>(json: Json<'_>, type_name: &str) -> Fit<T> {
    if let Ok(plain) = json.text().parse() {
        return Ok(plain);
    }
    let out_of_range = || Misfit::new(format!("is out of the range of {type_name}"));
    let number = Decimal::read(json)?;
    if json.json_type() == JsonType::String {
        let text = json.unquoted()?;
        let digits = text.strip_prefix('-').unwrap_or(&text);
        if text != "0" && (digits.starts_with('0') || !digits.bytes().all(|it| it.is_ascii_digit()))
        {
            return Err(Misfit::new("is a string that holds no plain whole number, such as 120"));
        }
    }
    if number.exponent + number.digits.len() as i64 > 20 {
        return Err(out_of_range());
    }
    number.unscaled(0, MAX_DIGITS)?.try_into().map_err(|_| out_of_range())
}

pub(super) trait Float: Copy + FromStr + LowerExp {
    const NAME: &str;
    /// Every number with at most this many digits survives the type, unless it is very large or very small.
    const SAFE_DIGITS: usize;

    fn is_normal(self) -> bool;
}

impl Float for f32 {
    const NAME: &str = "a float";
    const SAFE_DIGITS: usize = Self::DIGITS as usize;

    fn is_normal(self) -> bool {
        self.is_normal()
    }
}

impl Float for f64 {
    const NAME: &str = "a double";
    const SAFE_DIGITS: usize = Self::DIGITS as usize;

    fn is_normal(self) -> bool {
        self.is_normal()
    }
}

/// Takes a number if the nearest float gives its digits back, as that of 0.1 does. It also takes the strings with
/// which JSON spells the values that are no numbers.
pub(super) fn float<T: Float>(json: Json<'_>) -> Fit<T> {
    let inexact = || Misfit::new(format!("would be rounded as {}", T::NAME));
    if let r#""NaN""# | r#""Infinity""# | r#""-Infinity""# = json.text() {
        return json.unquoted()?.parse().map_err(|_| inexact());
    }
    let number = Decimal::read(json)?;
    let nearest: T = json.unquoted()?.parse().map_err(|_| inexact())?;
    let count = number.digits.len();
    let is_exact = count == 0
        || (count <= T::SAFE_DIGITS && nearest.is_normal())
        || number.has_same_size(&format!("{nearest:e}"))
        || number.has_same_size(&format!("{nearest:.*e}", count - 1));
    if is_exact { Ok(nearest) } else { Err(inexact()) }
}
