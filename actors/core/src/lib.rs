//! What every processor is written against: records, values, expressions, sessions and three small traits.
//!
//! This crate knows nothing of actors, SQLite or the network.

pub mod clock;
pub mod content;
pub mod event;
pub mod expr;
pub mod json;
pub mod memory;
pub mod monitor;
pub mod parcel;
pub mod processor;
pub mod record;
pub mod registry;
pub mod room;
pub mod session;
pub mod settings;
pub mod stored;
pub mod testing;
pub mod value;

pub use clock::{Clock, Timestamp};
pub use content::{Content, Importer};
pub use expr::{Expression, Template};
pub use monitor::Monitor;
pub use parcel::{Outcome, Parcel};
pub use processor::{Context, Device, Holding, Progress, RunId, Sink, Source, Transform};
pub use record::{Record, RecordId};
pub use registry::Registry;
pub use session::{Moment, Piece, Port, Session};
pub use settings::{ByteSize, FilePath, Period, Secret, Settings};
pub use value::{Map, Text, Value};
