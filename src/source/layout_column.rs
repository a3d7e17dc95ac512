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

    pub fn optional(name: &str, flag: &'static str) -> Self {
        Self { name: Name::exact(name), flag, is_optional: true }
    }
}

/// A column that is sent under a name of its own, as a header or as a member of the value.
#[derive(Clone, Debug)]
pub struct NamedColumn {
    pub name: String,
    pub column: LayoutColumn,
}

impl NamedColumn {
    pub fn parse(text: &str, flag: &'static str) -> Result<Self, String> {
        match text.split_once('=') {
            Some((name, column)) if !name.trim().is_empty() => Ok(Self {
                name: name.trim().into(),
                column: LayoutColumn::required(column.parse()?, flag),
            }),
            _ => Err("write NAME=COLUMN, such as type=event_type".into()),
        }
    }
}
