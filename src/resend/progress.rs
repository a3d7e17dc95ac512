//! Shows a progress bar on stderr, if stderr is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// `total` may be an estimate. The bar is cleared when it is dropped.
pub(super) fn bar(what: impl Into<String>, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {human_pos}/{human_len}")
        .expect("a valid template");
    ProgressBar::new(total)
        .with_style(style)
        .with_message(what.into())
        .with_finish(ProgressFinish::AndClear)
}
