/// The allocator of a static libc is slow. This one asks the kernel for its page size, which is 16 KiB on a
/// Raspberry Pi 5, and serves SQLite too, so that there is one heap.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    weirgate::main(|_| ())
}
