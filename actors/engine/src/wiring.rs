//! Where each processor's records go next. A wiring never changes: a new version of the flow gets a new one,
//! and trees that are under way finish on the old.

use std::sync::Arc;

use actix::Addr;
use weirgate_core::event::{Event, EventKind};
use weirgate_core::monitor::Totals;
use weirgate_core::registry::Role;
use weirgate_core::session::{Lane, Output, Route};
use weirgate_core::{ByteSize, Context, Monitor, Port, Record, RecordId, Text};
use weirgate_store::{Commit, Key};

use crate::plan::TransformOptions;
use crate::probe::Probe;
use crate::root::{Ack, Parked, RootActor, Unanchored};
use crate::shells::transform::{Hop, TransformShell};

/// The outputs of one processor.
pub struct Outlets {
    pub context: Context,
    pub role: Role,
    pub flow_version: u64,
    pub probe: Arc<Probe>,
    /// By [`Port`]: its name, and who reads it.
    pub ports: Vec<(Text, Vec<Inlet>)>,
    pub dead_letters: Key,
    /// The root of the records that are anchored to nothing.
    pub unanchored: Addr<RootActor>,
}

/// The way into one processor.
#[derive(Clone)]
pub enum Inlet {
    Transform {
        instances: Vec<Addr<TransformShell>>,
        options: Arc<TransformOptions>,
    },
    /// `is_prompt` for a sink that may deliver records before they are stored.
    Queue {
        queue: Key,
        limit: u64,
        reader: Monitor,
        is_prompt: bool,
    },
}

/// Names one tree to its root.
#[derive(Clone)]
pub struct Anchor {
    pub root: Addr<RootActor>,
    pub tree: u64,
}

/// One step of a tree: what it adds to the commit, and the batches it passes on.
pub struct Step {
    anchor: Anchor,
    /// The XOR of the edge that this step completes and of those that it opens.
    edges: u64,
    pub commit: Commit,
    hops: Vec<(Addr<TransformShell>, Hop)>,
    parked: Option<Parked>,
}

impl Step {
    /// A tree's first step completes no edge, and has `edge` 0.
    pub fn new(anchor: Anchor, edge: u64) -> Self {
        Self { anchor, edges: edge, commit: Commit::default(), hops: Vec::new(), parked: None }
    }

    /// Passes on the next chunk of `output`. The root keeps any rest until there is credit for it.
    pub fn emit(&mut self, outlets: &Arc<Outlets>, mut output: Output) {
        let chunk = output.next_chunk(&outlets.context);
        self.count(outlets.role, chunk.totals);
        let first_event = self.commit.events.len();
        self.commit.events.extend(chunk.events);
        for lane in chunk.lanes {
            outlets.probe.see(&outlets.ports[lane.port.0].0, &lane.records);
            match lane.route {
                Route::Unanchored => outlets.unanchored.do_send(Unanchored(outlets.clone(), lane)),
                _ => self.fan_out(outlets, lane),
            }
        }
        self.commit.events[first_event..].iter_mut().for_each(|event| event.flow_version = outlets.flow_version);
        self.parked = output.has_more().then(|| Parked { outlets: outlets.clone(), output });
    }

    fn count(&mut self, role: Role, Totals { records_in, records_out, dropped, failed }: Totals) {
        let tally = &mut self.commit.tally;
        tally.dirty += failed;
        tally.dropped += dropped;
        tally.parts += (records_out + dropped + failed).saturating_sub(records_in);
        match role {
            Role::Source => tally.read += records_in,
            Role::Sink => tally.written += records_out,
            Role::Transform | Role::StatefulTransform => {}
        }
    }

    /// The first reader gets the records themselves, and each other one clones with ids of their own.
    pub fn fan_out(&mut self, outlets: &Outlets, Lane { port, route, mut records }: Lane) {
        let (context, (port_name, readers)) = (&outlets.context, &outlets.ports[port.0]);
        let Some((first, others)) = readers.split_first() else {
            if port != Port::FAILURE {
                let reason = format!("it left by `{}.{port_name}`, which nothing reads", context.name);
                records.iter_mut().for_each(|record| record.mark_failed(&context.name, &reason));
                context.monitor.count("dead_letters", records.len() as u64);
                context.monitor.report(reason);
                self.commit.tally.dirty += records.len() as u64;
            }
            return self.append(&outlets.dead_letters, records);
        };
        for reader in others {
            let clones: Vec<_> =
                records.iter().map(|record| Record { id: RecordId::fresh(), ..record.clone() }).collect();
            let event = Event::new(EventKind::Clone, &context.name, context.clock.now(), "");
            self.commit.events.push(event.from(records.iter().map(|it| it.id)).of(clones.iter().map(|it| it.id)));
            self.deliver(outlets, reader, route, clones);
        }
        self.deliver(outlets, first, route, records);
    }

    pub fn deliver(&mut self, sender: &Outlets, inlet: &Inlet, route: Route, mut records: Vec<Record>) {
        match inlet {
            Inlet::Queue { queue, limit, reader, is_prompt } => {
                if !records.is_empty() {
                    let is_ready = *is_prompt && !reader.has_problem();
                    self.commit.needs_storage |= !is_ready;
                    self.commit.is_urgent |= is_ready;
                }
                let mut refused: Vec<_> = records.extract_if(.., |record| record.content.size() > *limit).collect();
                for record in &mut refused {
                    let (size, limit) = (ByteSize(record.content.size()), ByteSize(*limit));
                    let reason = format!("the record is {size}, and the queue of `{queue}` holds at most {limit}");
                    record.mark_failed(&queue.name, &reason);
                    sender.context.monitor.report(reason);
                }
                self.commit.tally.dirty += refused.len() as u64;
                self.append(&sender.dead_letters, refused);
                self.append(queue, records);
            }
            Inlet::Transform { instances, options } => match (route, &options.group_by) {
                (Route::Direct(chosen), _) => self.hop(&instances[chosen % instances.len()], records),
                (_, Some(key)) if instances.len() > 1 => {
                    let mut groups = vec![Vec::new(); instances.len()];
                    // Records that have no key are one group.
                    let group = |record: &Record| key.key(record).unwrap_or_default() as usize % instances.len();
                    records.into_iter().for_each(|record| groups[group(&record)].push(record));
                    let filled = instances.iter().zip(groups).filter(|(_, group)| !group.is_empty());
                    filled.for_each(|(instance, group)| self.hop(instance, group));
                }
                _ => self.hop(&instances[self.anchor.tree as usize % instances.len()], records),
            },
        }
    }

    /// The root hears first, so that it sees the steps of a path in their order.
    pub fn send(self) {
        let Self { anchor, edges, commit, hops, parked } = self;
        anchor.root.do_send(Ack { tree: anchor.tree, edges, commit, parked });
        hops.into_iter().for_each(|(shell, hop)| shell.do_send(hop));
    }

    fn append(&mut self, queue: &Key, records: Vec<Record>) {
        let bytes = records.iter().map(Record::size).sum();
        self.commit.needs_storage |= !records.is_empty() && queue.is_dead_letters();
        self.commit.append(queue, records, bytes);
    }

    fn hop(&mut self, shell: &Addr<TransformShell>, records: Vec<Record>) {
        let edge = new_edge();
        self.edges ^= edge;
        self.hops.push((shell.clone(), Hop { anchor: self.anchor.clone(), edge, records }));
    }
}

/// Each edge is XORed into its tree when opened and again when completed, so zero means that none is open.
pub fn new_edge() -> u64 {
    fastrand::u64(1..)
}
