//! The whole soak. Its arguments are the seed, which picks the faults and the writers' transactions,
//! and the number of faults.

fn main() {
    let arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let mut numbers = arguments.map(|text| text.parse::<u64>().expect("the arguments are numbers"));
    let (seed, faults) = (numbers.next().unwrap_or(1), numbers.next().unwrap_or(500));
    let (faults, events) = (faults as usize, faults * 10_000);
    soak::run(&soak::Settings { seed, faults, events, time: Default::default() });
}
