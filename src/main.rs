/// It serves librdkafka's `malloc` too, which is called several times for each record.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    walpost::commands::main()
}
