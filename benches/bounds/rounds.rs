//! Runs that are compared take turns, because the machine's speed changes within minutes.

pub const ROUNDS: usize = 3;

pub fn median(runs: &[f64]) -> f64 {
    let mut sorted = runs.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}
