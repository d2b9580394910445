#[cfg(feature = "processing")]
mod compression;
mod dedupe;
#[cfg(feature = "processing")]
mod encode;
#[cfg(feature = "extensions")]
mod extensions;
mod field_path;
mod filter;
#[cfg(feature = "processing")]
mod lookup;
mod parse;
mod route;
mod set;
mod split;
#[cfg(feature = "processing")]
mod stateful;

use weirgate_core::{Content, Port, Record, Registry, Session};

pub fn register(registry: &mut Registry) {
    registry.transform::<parse::Parse>("parse");
    registry.transform::<filter::Filter>("filter");
    registry.transform::<set::Set>("set");
    registry.transform::<route::Route>("route");
    registry.transform::<split::Split>("split");
    registry.transform::<dedupe::Dedupe>("dedupe");
    #[cfg(feature = "processing")]
    {
        stateful::register(registry);
        registry.transform::<lookup::Lookup>("lookup");
        registry.transform::<encode::Encode>("encode");
        registry.transform::<compression::Compress>("compress");
        registry.transform::<compression::Decompress>("decompress");
    }
    #[cfg(feature = "extensions")]
    extensions::register(registry);
}

/// Passes a record on with new content, or fails it with the reason.
fn rewrite(mut record: Record, content: Result<Content, String>, session: &mut Session) {
    match content {
        Ok(content) => {
            session.write(&mut record, content);
            session.emit(record, Port::SUCCESS);
        }
        Err(reason) => session.fail(record, reason),
    }
}

/// Reads a file that a setting names. A pipe or a device could keep the reader waiting for ever.
#[cfg(any(feature = "processing", feature = "extensions"))]
fn read_file(path: &std::path::Path, limit: weirgate_core::ByteSize) -> anyhow::Result<Vec<u8>> {
    let file = std::fs::metadata(path)?;
    anyhow::ensure!(file.is_file(), "it is not a file");
    anyhow::ensure!(file.len() <= limit.0, "it is larger than {limit}");
    Ok(std::fs::read(path)?)
}
