//! One minute of `./dev soak`.

#[path = "../soak/src/lib.rs"]
mod full;

#[test]
fn a_minute_of_faults_loses_and_reorders_nothing() {
    let time = std::time::Duration::from_secs(60);
    full::run(&full::Goal { seed: 1, faults: 9, events: 50_000, time });
}
