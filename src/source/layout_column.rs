//! A column of the outbox table, as a layout or a template names it.

use crate::model::name::Name;

#[derive(Clone, Debug)]
pub struct LayoutColumn {
    pub name: Name,
    /// The flag that chooses this column. An error about the column points to it.
    pub flag: &'static str,
    /// Whether the table may lack the column. Only a preset's columns can be optional.
    pub is_optional: bool,
}

impl LayoutColumn {
    pub fn required(name: Name, flag: &'static str) -> Self {
        Self { name, flag, is_optional: false }
    }

    pub(super) fn optional(name: &str, flag: &'static str) -> Self {
        Self { name: Name::exact(name), flag, is_optional: true }
    }
}
