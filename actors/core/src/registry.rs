//! Processor types by name, with their Rust types erased for the engine.

use std::pin::Pin;
use std::sync::Arc;

use anyhow::Result;
use schemars::{Schema, SchemaGenerator};

use crate::settings::{self, Description, Findings, Node};
use crate::{Context, Holding, Moment, Parcel, Progress, Record, Session, Settings, Sink, Source, Text, Transform};

pub type LocalFuture<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

pub trait AnySource {
    fn read<'a>(&'a mut self, session: &'a mut Session) -> LocalFuture<'a, Result<Progress>>;
    fn close(self: Box<Self>) -> LocalFuture<'static, ()>;
}

impl<T: Source> AnySource for T {
    fn read<'a>(&'a mut self, session: &'a mut Session) -> LocalFuture<'a, Result<Progress>> {
        Box::pin(Source::read(self, session))
    }

    fn close(self: Box<Self>) -> LocalFuture<'static, ()> {
        Box::pin(Source::close(*self))
    }
}

pub trait AnyTransform {
    fn process(&mut self, session: &mut Session) -> Result<()>;
    fn admit<'a>(&'a mut self, waiting: &'a [Record], session: &'a mut Session) -> LocalFuture<'a, Result<usize>>;
    fn due(&self) -> Option<Moment>;
    fn wake(&mut self, session: &mut Session) -> Result<()>;
    fn flush(&mut self, session: &mut Session) -> Result<Progress>;
    fn holdings(&mut self, session: &Session) -> Vec<Holding>;
}

impl<T: Transform> AnyTransform for T {
    fn process(&mut self, session: &mut Session) -> Result<()> {
        Transform::process(self, session)
    }

    fn admit<'a>(&'a mut self, waiting: &'a [Record], session: &'a mut Session) -> LocalFuture<'a, Result<usize>> {
        Box::pin(Transform::admit(self, waiting, session))
    }

    fn due(&self) -> Option<Moment> {
        Transform::due(self)
    }

    fn wake(&mut self, session: &mut Session) -> Result<()> {
        Transform::wake(self, session)
    }

    fn flush(&mut self, session: &mut Session) -> Result<Progress> {
        Transform::flush(self, session)
    }

    fn holdings(&mut self, session: &Session) -> Vec<Holding> {
        Transform::holdings(self, session)
    }
}

pub trait AnySink {
    fn destination(&self) -> Text;
    fn ready(&mut self) -> LocalFuture<'_, Result<usize>>;
    fn send(&mut self, parcel: Parcel) -> LocalFuture<'_, Result<()>>;
    fn flush(&mut self);
    fn finish(&mut self) -> LocalFuture<'_, Result<()>>;
    fn close(self: Box<Self>) -> LocalFuture<'static, ()>;
}

impl<T: Sink> AnySink for T {
    fn destination(&self) -> Text {
        Sink::destination(self)
    }

    fn ready(&mut self) -> LocalFuture<'_, Result<usize>> {
        Box::pin(Sink::ready(self))
    }

    fn send(&mut self, parcel: Parcel) -> LocalFuture<'_, Result<()>> {
        Box::pin(Sink::send(self, parcel))
    }

    fn flush(&mut self) {
        Sink::flush(self);
    }

    fn finish(&mut self) -> LocalFuture<'_, Result<()>> {
        Box::pin(Sink::finish(self))
    }

    fn close(self: Box<Self>) -> LocalFuture<'static, ()> {
        Box::pin(Sink::close(*self))
    }
}

pub type OpenSource = Arc<dyn Fn(&Session) -> Result<Box<dyn AnySource>> + Send + Sync>;
pub type OpenTransform = Arc<dyn Fn(&Session) -> Result<Box<dyn AnyTransform>> + Send + Sync>;
pub type OpenSink = Arc<dyn Fn(&Context) -> Result<Box<dyn AnySink>> + Send + Sync>;

/// Makes instances of a processor from its checked settings.
#[derive(Clone)]
pub enum Opener {
    Source(OpenSource),
    Transform(OpenTransform),
    Sink(OpenSink),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Source,
    Transform,
    StatefulTransform,
    Sink,
}

impl Role {
    /// Whether its input is a stored queue.
    pub fn has_queue(self) -> bool {
        matches!(self, Self::StatefulTransform | Self::Sink)
    }
}

/// A processor whose settings have been read and checked.
#[derive(Clone)]
pub struct Configured {
    pub opener: Opener,
    pub description: Description,
}

pub struct Kind {
    pub name: &'static str,
    pub role: Role,
    pub schema: fn(&mut SchemaGenerator) -> Schema,
    /// Reads settings inside a [`settings::Scope`]. Gives nothing if it found an error.
    pub configure: fn(&Node, &mut Findings) -> Option<Configured>,
}

#[derive(Default)]
pub struct Registry {
    kinds: Vec<Kind>,
}

impl Registry {
    pub fn source<T: Source>(&mut self, name: &'static str) -> &mut Self {
        self.add::<T::Settings>(name, Role::Source, |node, findings| {
            configure(node, findings, |settings: Arc<T::Settings>| {
                Opener::Source(Arc::new(move |session| Ok(Box::new(T::open(settings.clone(), session)?))))
            })
        })
    }

    pub fn transform<T: Transform>(&mut self, name: &'static str) -> &mut Self {
        let role = if T::STATEFUL { Role::StatefulTransform } else { Role::Transform };
        self.add::<T::Settings>(name, role, |node, findings| {
            configure(node, findings, |settings: Arc<T::Settings>| {
                Opener::Transform(Arc::new(move |session| Ok(Box::new(T::open(settings.clone(), session)?))))
            })
        })
    }

    pub fn sink<T: Sink>(&mut self, name: &'static str) -> &mut Self {
        self.add::<T::Settings>(name, Role::Sink, |node, findings| {
            configure(node, findings, |settings: Arc<T::Settings>| {
                Opener::Sink(Arc::new(move |context| Ok(Box::new(T::open(settings.clone(), context)?))))
            })
        })
    }

    pub fn kinds(&self) -> &[Kind] {
        &self.kinds
    }

    pub fn get(&self, name: &str) -> Option<&Kind> {
        self.kinds.iter().find(|kind| kind.name == name)
    }

    fn add<S: Settings>(
        &mut self,
        name: &'static str,
        role: Role,
        configure: fn(&Node, &mut Findings) -> Option<Configured>,
    ) -> &mut Self {
        assert!(self.get(name).is_none(), "two processor types are named {name}");
        self.kinds.push(Kind { name, role, schema: S::json_schema, configure });
        self
    }
}

fn configure<S: Settings>(
    node: &Node,
    findings: &mut Findings,
    opener: impl FnOnce(Arc<S>) -> Opener,
) -> Option<Configured> {
    let settings: S = settings::read_checked(node, findings)?;
    Some(Configured { description: settings.describe(), opener: opener(Arc::new(settings)) })
}
