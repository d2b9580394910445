//! A layer between SQLite and its files that tells damage from a card which fails for a moment.
//!
//! - Each page of the database ends in a CRC-32. SQLite trusts a page's layout, keys and row ids, so one changed byte
//!   could otherwise hide rows or state, and nobody would know.
//! - SQLite takes any read error for damage. Here it is damage only if it persists while the rest can be read.

use std::ffi::{CStr, c_int, c_void};
use std::path::Path;
use std::sync::{LazyLock, Once, OnceLock};

use rusqlite::ffi::{self, sqlite3_file, sqlite3_io_methods, sqlite3_vfs};
use rusqlite::{Connection, OpenFlags};

use crate::database::PAGE_BYTES;

const PAGE: usize = PAGE_BYTES as usize;
const CHECKSUM: usize = 4;
const SMALLEST_PAGE: c_int = 512;
const READ_ATTEMPTS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub enum Checksums {
    Verified,
    /// To save what is left on a damaged page.
    Ignored,
}

/// The layers, in the order of [`Checksums`].
const NAMES: [&CStr; 2] = [c"verified", c"unverified"];

type Open =
    unsafe extern "C" fn(*mut sqlite3_vfs, ffi::sqlite3_filename, *mut sqlite3_file, c_int, *mut c_int) -> c_int;

// SAFETY: the default file system is built in, so it is there and has this function.
static SYSTEM_OPEN: LazyLock<Open> =
    LazyLock::new(|| unsafe { (*ffi::sqlite3_vfs_find(std::ptr::null())).xOpen }.expect("it can open files"));

/// SQLite sees only the first field.
#[repr(C)]
struct Methods {
    own: sqlite3_io_methods,
    system: sqlite3_io_methods,
    /// `None` for a log, which has checksums of SQLite's own.
    checksums: Option<Checksums>,
}

pub fn open(path: &Path, checksums: Checksums) -> rusqlite::Result<Connection> {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        for name in NAMES {
            // SAFETY: a copy of the default file system, which lives as long as the process.
            unsafe {
                let system = *ffi::sqlite3_vfs_find(std::ptr::null());
                let layer = sqlite3_vfs { zName: name.as_ptr(), xOpen: Some(open_file), ..system };
                ffi::sqlite3_vfs_register(Box::into_raw(Box::new(layer)), 0);
            }
        }
    });
    Connection::open_with_flags_and_vfs(path, OpenFlags::default(), NAMES[checksums as usize])
}

/// For a database that has no page yet.
pub fn leave_room_for_checksums(connection: &Connection) {
    let mut bytes = CHECKSUM as c_int;
    // SAFETY: this control takes a pointer to one integer.
    unsafe {
        let (database, control) = (connection.handle(), ffi::SQLITE_FCNTL_RESERVE_BYTES);
        ffi::sqlite3_file_control(database, c"main".as_ptr(), control, (&raw mut bytes).cast());
    }
}

/// It covers the page's place too, so that a page in another's place is noticed.
fn checksum(page: &[u8], offset: i64) -> [u8; CHECKSUM] {
    let mut hasher = crc32fast::Hasher::new_with_initial((offset / PAGE as i64) as u32);
    hasher.update(&page[..PAGE - CHECKSUM]);
    hasher.finalize().to_le_bytes()
}

unsafe extern "C" fn open_file(
    layer: *mut sqlite3_vfs,
    name: ffi::sqlite3_filename,
    file: *mut sqlite3_file,
    flags: c_int,
    granted: *mut c_int,
) -> c_int {
    static METHODS: [OnceLock<Methods>; 3] = [const { OnceLock::new() }; 3];
    // SAFETY: SQLite's own arguments are passed on, and a file that has opened has methods.
    unsafe {
        let result = SYSTEM_OPEN(layer, name, file, flags, granted);
        if result == ffi::SQLITE_OK && flags & (ffi::SQLITE_OPEN_MAIN_DB | ffi::SQLITE_OPEN_WAL) != 0 {
            let of_layer =
                if CStr::from_ptr((*layer).zName) == NAMES[0] { Checksums::Verified } else { Checksums::Ignored };
            let checksums = (flags & ffi::SQLITE_OPEN_MAIN_DB != 0).then_some(of_layer);
            let methods = METHODS[checksums.map_or(2, |it| it as usize)].get_or_init(|| {
                let system = *(*file).pMethods;
                Methods {
                    own: sqlite3_io_methods { xRead: Some(read), xWrite: Some(write), ..system },
                    system,
                    checksums,
                }
            });
            (*file).pMethods = std::ptr::from_ref(methods).cast();
        }
        result
    }
}

unsafe extern "C" fn read(file: *mut sqlite3_file, buffer: *mut c_void, size: c_int, offset: i64) -> c_int {
    // SAFETY: only `open_file` installs this function, and SQLite gives a buffer of `size` bytes.
    unsafe {
        let Methods { system, checksums, .. } = &*(*file).pMethods.cast();
        let Some(read) = system.xRead else { return ffi::SQLITE_IOERR_READ };
        // The rest are the file's header, and parts of large rows, which have checksums of their own.
        let is_page = size as usize == PAGE || offset == 0 && size >= SMALLEST_PAGE;
        let elsewhere = if offset < PAGE as i64 { 2 * PAGE as i64 } else { 0 };
        for _ in 0..READ_ATTEMPTS {
            match read(file, buffer, size, offset) {
                ffi::SQLITE_IOERR_CORRUPTFS if read(file, buffer, 1, elsewhere) == ffi::SQLITE_IOERR_CORRUPTFS => {
                    return ffi::SQLITE_IOERR_READ;
                }
                ffi::SQLITE_IOERR_CORRUPTFS => {}
                ffi::SQLITE_OK if *checksums == Some(Checksums::Verified) && is_page => {
                    let page = std::slice::from_raw_parts(buffer.cast::<u8>(), size as usize);
                    let is_whole = page.len() == PAGE && page.ends_with(&checksum(page, offset));
                    return if is_whole { ffi::SQLITE_OK } else { ffi::SQLITE_CORRUPT };
                }
                result => return result,
            }
        }
        ffi::SQLITE_CORRUPT
    }
}

unsafe extern "C" fn write(file: *mut sqlite3_file, buffer: *const c_void, size: c_int, offset: i64) -> c_int {
    // SAFETY: as in `read`.
    unsafe {
        let Methods { system, checksums, .. } = &*(*file).pMethods.cast();
        let Some(write) = system.xWrite else { return ffi::SQLITE_IOERR_WRITE };
        if checksums.is_none() || size as usize != PAGE {
            return write(file, buffer, size, offset);
        }
        let mut page = *buffer.cast::<[u8; PAGE]>();
        let checksum = checksum(&page, offset);
        page[PAGE - CHECKSUM..].copy_from_slice(&checksum);
        write(file, page.as_ptr().cast(), size, offset)
    }
}
