//! Looks through the stored events in short reads, so that commits go on in between.

use actix::{Actor, Addr, Context, Handler, Message, ResponseFuture};
use anyhow::Result;
use tokio::sync::oneshot;
use weirgate_core::RecordId;
use weirgate_core::event::Event;

use crate::messages::ReadEvents;
use crate::queues::Queues;

pub struct Provenance {
    pub queues: Addr<Queues>,
}

impl Actor for Provenance {
    type Context = Context<Self>;
}

pub struct EventsOf(pub RecordId);

impl Message for EventsOf {
    type Result = Result<Vec<Event>>;
}

impl Handler<EventsOf> for Provenance {
    type Result = ResponseFuture<Result<Vec<Event>>>;

    fn handle(&mut self, EventsOf(id): EventsOf, _: &mut Context<Self>) -> Self::Result {
        let queues = self.queues.clone();
        Box::pin(async move {
            let (mut found, mut next) = (Vec::new(), Some(0));
            while let Some(from) = next {
                let (reply, answer) = oneshot::channel();
                queues.do_send(ReadEvents(from, reply));
                let events;
                (events, next) = answer.await??;
                found.extend(events.into_iter().filter(|event| event.ids.contains(id) || event.parents.contains(id)));
            }
            Ok(found)
        })
    }
}
