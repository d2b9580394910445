//! Bounds the memory of one parsed value. Two bytes of `[0,0,…]` become 32, so a limit on the text is not enough.

use crate::{Text, Value};

pub const MAX_BYTES: usize = 32 << 20;
/// What a list or a map takes before its items: its share count, and the least room that a vector grows to.
const COLLECTION_BYTES: usize = 200;

/// What may still be built. A parser does not count text and bytes, since they are no larger than in its input.
pub struct Room(usize);

pub struct NoRoom;

impl Default for Room {
    fn default() -> Self {
        Self(MAX_BYTES)
    }
}

impl Room {
    pub fn of(bytes: usize) -> Self {
        Self(bytes)
    }

    pub fn take_collection(&mut self) -> Result<(), NoRoom> {
        self.take(COLLECTION_BYTES)
    }

    pub fn take_item(&mut self) -> Result<(), NoRoom> {
        self.take(size_of::<Value>())
    }

    pub fn take_field(&mut self) -> Result<(), NoRoom> {
        self.take(size_of::<(Text, Value)>())
    }

    pub fn take(&mut self, bytes: usize) -> Result<(), NoRoom> {
        self.0 = self.0.checked_sub(bytes).ok_or(NoRoom)?;
        Ok(())
    }
}

impl From<NoRoom> for String {
    fn from(_: NoRoom) -> Self {
        format!("its values would take over {} MiB of memory", MAX_BYTES >> 20)
    }
}
