//! The receiver's answers on their way back. They go at QoS 0, since a sender that misses one asks again.

use std::cell::RefCell;
use std::time::Instant;

use weirgate_core::Monitor;
use weirgate_core::settings::IndexMap;

use super::answer_topic;
use super::format::{Answer, Frame};
use crate::Qos;
use crate::link::{self, Loss, Payload, Publication, Sender, Wire};

/// More are left out while the link takes none.
const MAX_WAITING: usize = 16_384;

pub struct Answers {
    /// For each stream only the latest, which says all that the earlier ones did.
    waiting: RefCell<IndexMap<u64, (String, Answer)>>,
    monitor: Monitor,
}

impl Answers {
    pub fn new(monitor: Monitor) -> Self {
        Self { waiting: RefCell::default(), monitor }
    }

    pub fn add(&self, stream: u64, envelope_topic: &str, answer: Answer) {
        let waiting = &mut *self.waiting.borrow_mut();
        if waiting.len() < MAX_WAITING {
            waiting.insert(stream, (answer_topic(envelope_topic), answer));
        }
    }
}

impl Sender for Answers {
    fn fill(&self, wire: &mut Wire) -> Option<Instant> {
        while wire.has_room() {
            let (_, (topic, answer)) = self.waiting.borrow_mut().pop()?;
            let publication = Publication { topic: &topic, qos: Qos::AtMostOnce, retain: false, properties: None };
            if let Err(reason) = wire.send(0, &publication, Payload::Bytes(&Frame::Answer(answer).write()), u64::MAX) {
                self.monitor.report(format_args!("cannot answer an envelope: {reason}"));
            }
        }
        None
    }

    fn answered(&self, _: u64, _: link::Answer) {}

    fn connection_lost(&self, _: &Loss) -> bool {
        false
    }
}
