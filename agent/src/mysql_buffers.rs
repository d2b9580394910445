//! The MySQL driver would keep 128 buffers of up to 4 MiB each, and takes other limits only from the environment.
//!
//! That is safe to change only while there is one thread. A program may have started others by the time it calls
//! [`crate::main`], so this runs before its own `main`.

// SAFETY: the C library calls each function in this section once, and this one takes no argument and cannot unwind.
#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = set_limits;

extern "C" fn set_limits() {
    for (name, value) in [("MYSQL_ASYNC_BUFFER_POOL_CAP", "4"), ("MYSQL_ASYNC_BUFFER_SIZE_CAP", "131072")] {
        // SAFETY: `main` has not begun, so there is no other thread.
        unsafe { std::env::set_var(name, value) };
    }
}
