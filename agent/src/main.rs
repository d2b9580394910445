/// The allocator of a static libc is slow. This one asks the kernel for its page size, which is 16 KiB on a
/// Raspberry Pi 5, and serves SQLite too, so that there is one heap.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // The MySQL driver would keep 128 buffers of up to 4 MiB each, and takes another limit only in this way.
    #[cfg(feature = "mysql")]
    for (name, value) in [("MYSQL_ASYNC_BUFFER_POOL_CAP", "4"), ("MYSQL_ASYNC_BUFFER_SIZE_CAP", "131072")] {
        // SAFETY: there is no other thread yet.
        unsafe { std::env::set_var(name, value) };
    }
    weirgate::main(|_| ())
}
