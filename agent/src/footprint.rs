//! Keeps the binary's own pages out of memory where they are not needed.

use std::ffi::c_void;

use rustix::mm::{Advice, madvise};

unsafe extern "C" {
    // The linker puts these at the start of the binary and at the end of its code.
    static __executable_start: u8;
    static etext: u8;
}

/// Each stripe costs the kernel a little memory. Advice for less than a page is refused, which does no harm.
const STRIPE: usize = 8 << 10;
const LARGEST_PAGE: usize = 64 << 10;

fn code_size() -> usize {
    ((&raw const etext).addr() - (&raw const __executable_start).addr()) / LARGEST_PAGE * LARGEST_PAGE
}

fn advise(offset: usize, length: usize, advice: Advice) {
    let start = (&raw const __executable_start).wrapping_add(offset);
    // SAFETY: these pages are never written, so whichever of them is used again comes back from the file unchanged.
    _ = unsafe { madvise(start.cast_mut().cast::<c_void>(), length, advice) };
}

/// Reading ahead would bring nearly the whole binary into memory, though a flow runs only a part of it.
pub fn load_code_on_demand() {
    advise(0, code_size(), Advice::Random);
}

/// With each page that is used, the kernel maps 64 KiB or more of cached neighbours, but none across a change of flags.
/// Code is never in a core dump anyway, so that flag serves to make such changes.
pub fn map_code_in_stripes() {
    (0..code_size()).step_by(2 * STRIPE).for_each(|offset| advise(offset, STRIPE, Advice::LinuxDontDump));
}

/// Lets go of the code that has run so far. Parsing the command line and the flow takes more of it than running does.
pub fn release_code() {
    // It would take a debugger's breakpoints along.
    if !cfg!(debug_assertions) {
        advise(0, code_size(), Advice::LinuxDontNeed);
    }
}
