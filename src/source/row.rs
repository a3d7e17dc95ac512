//! One row's values, which are in Postgres's text form.

use super::value::Value;
use crate::model::column_type::Kind;
use crate::model::event::Span;

/// A column's index in the relation, and its type.
#[derive(Clone, Copy, Debug)]
pub(super) struct Field {
    pub index: usize,
    pub kind: Kind,
    pub modifier: i32,
}

/// `spans` says where each column's value is in `text`.
#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub text: &'a [u8],
    pub spans: &'a [Span],
}

impl<'a> Row<'a> {
    /// Gives `None` for a NULL, and for a column that the row does not have.
    pub fn get(self, field: Option<Field>) -> Option<Value<'a>> {
        let Field { index, kind, modifier } = field?;
        Some(Value { text: self.text.get(self.spans.get(index)?.clone()?)?, kind, modifier })
    }
}
