//! The whole soak. Its argument is the seed, which picks the faults and the writers' transactions.

#[allow(dead_code, unused_imports, reason = "the harness also serves the tests")]
#[path = "../tests/harness/mod.rs"]
mod harness;
#[path = "../tests/soak/mod.rs"]
mod soak;

fn main() {
    let seed = std::env::args().skip(1).find(|argument| argument != "--bench");
    let seed = seed.map_or(1, |seed| seed.parse().expect("the seed is a number"));
    soak::run(&soak::Goal { seed, faults: 500, events: 5_000_000, time: Default::default() });
}
