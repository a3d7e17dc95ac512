//! Flags that many tests pass.

pub const AT_LEAST_ONCE: &[&str] = &["--delivery", "at-least-once"];
pub const EXACTLY_ONCE: &[&str] = &["--delivery", "exactly-once"];
pub const PARK: &[&str] = &["--on-poison", "park"];
pub const SKIP: &[&str] = &["--on-poison", "skip"];
pub const MODES: [&[&str]; 2] = [AT_LEAST_ONCE, EXACTLY_ONCE];
