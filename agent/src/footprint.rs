//! Keeps the binary's own pages out of memory where they are not needed.

use std::ffi::c_void;

use rustix::mm::{Advice, madvise};

unsafe extern "C" {
    // The linker puts these at the start of the binary and at the end of its code.
    static __executable_start: u8;
    static etext: u8;
}

fn advise(advice: Advice) {
    let (start, end) = (&raw const __executable_start, &raw const etext);
    let whole_pages = (end.addr() - start.addr()) & !0xFFFF;
    // SAFETY: these pages are never written, so whichever of them is used again comes back from the file unchanged.
    _ = unsafe { madvise(start.cast_mut().cast::<c_void>(), whole_pages, advice) };
}

/// Reading ahead would bring nearly the whole binary into memory, though a flow runs only a part of it.
pub fn load_code_on_demand() {
    advise(Advice::Random);
}

/// Lets go of the code that has run so far. Parsing the command line and the flow takes more of it than running does.
pub fn release_code() {
    // It would take a debugger's breakpoints along.
    if !cfg!(debug_assertions) {
        advise(Advice::LinuxDontNeed);
    }
}
