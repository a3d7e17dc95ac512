//! Advice that changes one of the server's settings.

use crate::model::advice::{Advice, Step};

/// Raises a limit of the server's that is now `most`, and that only a restart can change.
pub fn raise_and_restart(setting: &str, most: u32) -> Advice {
    set_and_restart(setting, &most.saturating_add(10).to_string())
}

/// `value` is written as in SQL.
pub fn set_and_restart(setting: &str, value: &str) -> Advice {
    Advice::from(alter_system(setting, value)).then("restart Postgres")
}

/// `ALTER SYSTEM` cannot share a transaction with another statement, so it has a step to itself.
pub fn alter_system(setting: &str, value: &str) -> Step {
    Step::sql(format!("ALTER SYSTEM SET {setting} = {value}")).lead_in("as a superuser")
}

pub fn reload() -> Step {
    Step::sql("SELECT pg_reload_conf()")
}
