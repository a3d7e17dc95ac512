//! The topics of one run.

/// A row's topic is `t` and a number, and each run puts its own prefix before that.
pub struct Topics {
    pub prefix: String,
    pub names: Vec<String>,
    pub partitions: i32,
}
