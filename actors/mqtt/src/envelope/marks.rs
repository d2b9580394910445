//! How far the receiver has come in each sender's queue. Stored as a version byte and postcard.
//!
//! An offset alone would not do: a sender that has an old copy of its data folder put back uses offsets again. Its new
//! records have a new epoch in their ids, so there is a mark for each epoch. A sender that passes on the records of
//! others keeps their epochs, but with a new data folder its offsets lie far from the old ones.

use serde::{Deserialize, Serialize};
use weirgate_core::{RecordId, Session, Text};

const VERSION: u8 = 1;
const PREFIX: &str = "envelopes/";
/// No sender repeats a record from this far behind its newest.
const REACH: u64 = 32_768;
/// An offset this far behind a mark is one of another data folder.
const FAR: u64 = 1 << 32;
const MAX_EPOCHS: usize = 1024;
/// Past this, the senders that have been silent for longest are forgotten. It holds about 300,000.
const MAX_BYTES: usize = 16 << 20;

#[derive(Default, Serialize, Deserialize)]
pub struct Marks {
    /// When the sender was last heard, in hours since 1970.
    hour: i64,
    /// The most recently used comes last.
    epochs: Vec<Mark>,
}

/// The last offset and the highest counter among the records of one epoch that were taken.
#[derive(Serialize, Deserialize)]
struct Mark {
    epoch: u64,
    offset: u64,
    counter: u64,
}

fn key(stream: u64) -> String {
    format!("{PREFIX}{stream:016x}")
}

/// What cannot be read counts as absent: when unsure, the receiver delivers.
fn parse(value: &[u8]) -> Marks {
    weirgate_core::stored::read(VERSION, value).unwrap_or_default()
}

impl Marks {
    pub fn of(stream: u64, session: &Session) -> Self {
        session.state().get(&key(stream)).map(|value| parse(value)).unwrap_or_default()
    }

    pub fn is_repeat(&self, offset: u64, id: RecordId) -> bool {
        let mark = self.epochs.iter().rfind(|mark| mark.epoch == id.epoch);
        mark.is_some_and(|mark| mark.offset.wrapping_sub(offset) < FAR && id.counter <= mark.counter)
    }

    pub fn note(&mut self, offset: u64, id: RecordId) {
        let known = self.epochs.iter().rposition(|mark| mark.epoch == id.epoch).map(|at| self.epochs.remove(at));
        let counter = known.map_or(id.counter, |mark| mark.counter.max(id.counter));
        self.epochs.push(Mark { epoch: id.epoch, offset, counter });
    }

    pub fn store(mut self, stream: u64, session: &mut Session) {
        let newest = self.epochs.last().map_or(0, |mark| mark.offset);
        self.epochs.retain(|mark| mark.offset.abs_diff(newest) <= REACH);
        self.epochs.drain(..self.epochs.len().saturating_sub(MAX_EPOCHS));
        self.hour = session.now().as_second() / 3600;
        session.set_state(&key(stream), weirgate_core::stored::write(vec![VERSION], &self));
        if session.state().size() > MAX_BYTES {
            let streams = session.state().iter().filter(|(key, _)| key.starts_with(PREFIX));
            let mut streams: Vec<(i64, Text)> = streams.map(|(key, value)| (parse(value).hour, key.clone())).collect();
            streams.sort_unstable();
            streams[..streams.len() / 4].iter().for_each(|(_, key)| session.remove_state(key));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_behind_the_mark_of_its_own_epoch_is_a_repeat() {
        let (mut marks, id) = (Marks::default(), |epoch, counter| RecordId { epoch, counter });
        marks.note(10, id(1, 500));
        marks.note(11, id(2, 1));
        assert!(marks.is_repeat(10, id(1, 500)) && marks.is_repeat(3, id(1, 7)) && marks.is_repeat(11, id(2, 1)));
        let retried_dead_letter = (12, id(1, 7));
        let after_a_lost_data_folder = (0, id(3, 1));
        let after_a_salvage = (9, id(1, 501));
        for (offset, id) in [retried_dead_letter, after_a_lost_data_folder, after_a_salvage] {
            assert!(!marks.is_repeat(offset, id));
        }
    }

    #[test]
    fn a_sender_whose_offsets_have_started_afresh_loses_no_record_with_an_older_id() {
        let (mut marks, id) = (Marks::default(), |counter| RecordId { epoch: 1, counter });
        marks.note(3 * FAR, id(500));
        assert!(!marks.is_repeat(FAR, id(7)));
        marks.note(FAR, id(7));
        assert!(marks.is_repeat(FAR, id(7)) && !marks.is_repeat(FAR + 1, id(6)));
    }

    #[test]
    fn marks_of_format_1_are_read_as_ever() {
        let marks = parse(b"\x01\x02\x01\x07\x0a\x05");
        assert!(marks.hour == 1 && marks.is_repeat(10, RecordId { epoch: 7, counter: 5 }));
        assert!(!marks.is_repeat(11, RecordId { epoch: 7, counter: 5 }));
    }
}
