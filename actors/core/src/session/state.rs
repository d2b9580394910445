//! A processor's stored state: byte values by key, capped in size, with an undo list for rollback.

use std::collections::BTreeMap;
use std::mem::take;

use anyhow::{Result, ensure};
use bytes::Bytes;

use crate::{ByteSize, Text};

pub const MAX_STATE_BYTES: usize = 32 << 20;

/// A key and its new value, or `None` where it was removed.
pub type StateChange = (Text, Option<Bytes>);

#[derive(Clone, Debug, Default)]
pub struct State {
    values: BTreeMap<Text, Bytes>,
    bytes: usize,
    /// What each changed key held when the session began.
    undo: BTreeMap<Text, Option<Bytes>>,
}

impl State {
    pub fn get(&self, key: &str) -> Option<&Bytes> {
        self.values.get(key)
    }

    /// In the order of the keys.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&Text, &Bytes)> {
        self.values.iter()
    }

    /// What counts towards [`MAX_STATE_BYTES`].
    pub fn size(&self) -> usize {
        self.bytes
    }

    pub(super) fn has_changed(&self) -> bool {
        self.undo.iter().any(|(key, before)| self.values.get(key) != before.as_ref())
    }

    pub(super) fn change(&mut self, key: &str, value: Option<Bytes>) {
        let before = self.put(key, value);
        self.undo.entry(key.into()).or_insert(before);
    }

    /// Gives the keys whose value really differs, so that rewriting the same value costs no flash.
    pub(super) fn commit(&mut self) -> Result<Vec<StateChange>> {
        ensure!(
            self.bytes <= MAX_STATE_BYTES,
            "the processor's state would exceed {}",
            ByteSize(MAX_STATE_BYTES as u64)
        );
        let changed = take(&mut self.undo).into_iter().filter(|(key, before)| self.values.get(key) != before.as_ref());
        Ok(changed.map(|(key, _)| (key.clone(), self.values.get(&key).cloned())).collect())
    }

    pub(super) fn rollback(&mut self) {
        for (key, before) in take(&mut self.undo) {
            self.put(&key, before);
        }
    }

    fn put(&mut self, key: &str, value: Option<Bytes>) -> Option<Bytes> {
        let size = |value: &Option<Bytes>| value.as_ref().map_or(0, |value| key.len() + value.len());
        self.bytes += size(&value);
        let before = match value {
            Some(value) => self.values.insert(key.into(), value),
            None => self.values.remove(key),
        };
        self.bytes -= size(&before);
        before
    }
}

impl FromIterator<(Text, Bytes)> for State {
    fn from_iter<I: IntoIterator<Item = (Text, Bytes)>>(entries: I) -> Self {
        let mut state = Self::default();
        entries.into_iter().for_each(|(key, value)| drop(state.put(&key, Some(value))));
        state
    }
}
