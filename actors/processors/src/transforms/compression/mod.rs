//! `compress` and `decompress`. Content that is stored as a file is streamed to another.

#[cfg(test)]
mod tests;

use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;

use anyhow::Result;
use flate2::{Compression, bufread};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{ByteSize, Content, Importer, Record, Session, Settings, Transform};
use zstd::zstd_safe::{DCtx, DParameter, ResetDirective};

/// Deflate, with no name, time or known system.
const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
/// A zstd frame says how much memory its reader needs. This allows 8 MiB, which is enough for levels up to 19.
const ZSTD_WINDOW_LOG: u32 = 23;

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    #[default]
    Gzip,
    Zstd,
    Zlib,
}

fn description() -> Description {
    Description { emits: Emits::Unparsed, is_heavy: true, ..Description::default() }
}

/// Compresses each record's content, as it would be sent. Small records gain little: `merge` them first.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CompressSettings {
    /// What to write.
    #[serde(default)]
    format: Format,
    /// Higher is smaller and slower: 1 to 9, or 1 to 19 for `zstd`. By default 6, or 3 for `zstd`.
    level: Option<u8>,
}

impl Settings for CompressSettings {
    fn check(&self, objections: &mut Objections) {
        let highest = if self.format == Format::Zstd { 19 } else { 9 };
        if self.level.is_some_and(|level| !(1..=highest).contains(&level)) {
            objections.error("level", "there is no such level", format!("write 1 to {highest}"));
        }
    }

    fn describe(&self) -> Description {
        description()
    }
}

/// Kept from record to record, since making one takes longer than compressing a small record.
enum Compressor {
    Gzip(flate2::write::DeflateEncoder<Vec<u8>>),
    Zlib(flate2::write::ZlibEncoder<Vec<u8>>),
    Zstd(zstd::bulk::Compressor<'static>),
}

pub struct Compress {
    level: u8,
    compressor: Compressor,
}

impl Transform for Compress {
    type Settings = CompressSettings;

    fn open(settings: Arc<CompressSettings>, _: &Session) -> Result<Self> {
        let level = settings.level.unwrap_or(if settings.format == Format::Zstd { 3 } else { 6 });
        let compressor = match settings.format {
            Format::Gzip => {
                Compressor::Gzip(flate2::write::DeflateEncoder::new(Vec::new(), Compression::new(level.into())))
            }
            Format::Zlib => {
                Compressor::Zlib(flate2::write::ZlibEncoder::new(Vec::new(), Compression::new(level.into())))
            }
            Format::Zstd => Compressor::Zstd(zstd::bulk::Compressor::new(level.into())?),
        };
        Ok(Self { level, compressor })
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(record) = session.get() {
            let packed = match &record.content {
                Content::File(_) => self.stream(&record.content, &session.context().importer),
                in_memory => self.pack(&in_memory.to_bytes(u64::MAX)?).map(Content::from),
            };
            super::rewrite(record, packed.map_err(|error| format!("cannot compress it: {error}")), session);
        }
        Ok(())
    }
}

impl Compress {
    fn pack(&mut self, plain: &[u8]) -> io::Result<Vec<u8>> {
        match &mut self.compressor {
            Compressor::Zstd(compressor) => compressor.compress(plain),
            Compressor::Zlib(encoder) => encoder.write_all(plain).and_then(|()| encoder.reset(Vec::new())),
            Compressor::Gzip(encoder) => {
                let (deflated, mut crc) =
                    (encoder.write_all(plain).and_then(|()| encoder.reset(Vec::new()))?, flate2::Crc::new());
                crc.update(plain);
                Ok([&GZIP_HEADER, &deflated[..], &crc.sum().to_le_bytes(), &crc.amount().to_le_bytes()].concat())
            }
        }
    }

    fn stream(&self, plain: &Content, importer: &Importer) -> io::Result<Content> {
        let (reader, level) = (plain.reader()?, Compression::new(self.level.into()));
        match self.compressor {
            Compressor::Gzip(_) => importer.import(bufread::GzEncoder::new(reader, level), 0),
            Compressor::Zlib(_) => importer.import(bufread::ZlibEncoder::new(reader, level), 0),
            Compressor::Zstd(_) => {
                importer.import(zstd::stream::read::Encoder::with_buffer(reader, self.level.into())?, 0)
            }
        }
    }
}

/// Unpacks each record's content. What is not compressed, is damaged or grows too large fails, unchanged.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DecompressSettings {
    /// What to expect. By default the first bytes tell.
    format: Option<Format>,
    /// The most that a record may unpack to.
    #[serde(default = "max_size")]
    max_size: ByteSize,
}

fn max_size() -> ByteSize {
    ByteSize(64 << 20)
}

impl Settings for DecompressSettings {
    fn describe(&self) -> Description {
        description()
    }
}

pub struct Decompress {
    settings: Arc<DecompressSettings>,
    zstd: Option<DCtx<'static>>,
}

impl Transform for Decompress {
    type Settings = DecompressSettings;

    fn open(settings: Arc<DecompressSettings>, _: &Session) -> Result<Self> {
        Ok(Self { settings, zstd: None })
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        let Importer { store, limit } = session.context().importer.clone();
        let importer = Importer { store, limit: limit.min(self.settings.max_size.0) };
        let mut grown = 0;
        while let Some(record) = session.get() {
            // Once the batch has grown large, the rest is unpacked only as there is credit for it.
            if grown > MOST_AT_ONCE {
                let (mut later, packed, importer) =
                    (Self { settings: self.settings.clone(), zstd: None }, record.clone(), importer.clone());
                let piece =
                    move || later.unpack(&packed, &importer).map(weirgate_core::Piece::new).map_err(anyhow::Error::msg);
                session.split(record, weirgate_core::Port::SUCCESS, std::iter::once_with(piece));
                continue;
            }
            let plain = self.unpack(&record, &importer);
            grown += plain.as_ref().map_or(0, Content::size);
            super::rewrite(record, plain, session);
        }
        Ok(())
    }
}

/// What one batch may unpack to before its records are made to wait their turn.
const MOST_AT_ONCE: u64 = 4 << 20;

impl Decompress {
    fn unpack(&mut self, record: &Record, importer: &Importer) -> Result<Content, String> {
        self.reader(&record.content).and_then(|plain| importer.import(plain, 0)).map_err(|error| match error.kind() {
            io::ErrorKind::FileTooLarge => format!("it unpacks to over {}; see `max_size`", ByteSize(importer.limit)),
            _ => format!("cannot decompress it: {error}"),
        })
    }

    fn reader(&mut self, content: &Content) -> io::Result<Box<dyn Read + '_>> {
        let mut packed = content.reader()?;
        let format = match (self.settings.format, packed.fill_buf()?) {
            (Some(format), [_, ..]) => format,
            (_, [0x1f, 0x8b, ..]) => Format::Gzip,
            (_, [0x28, 0xb5, 0x2f, 0xfd, ..]) => Format::Zstd,
            (_, [method, flags, ..]) if method & 0x8f == 8 && u16::from_be_bytes([*method, *flags]) % 31 == 0 => {
                Format::Zlib
            }
            _ => return Err(io::Error::other("it is not gzip, zstd or zlib")),
        };
        Ok(match format {
            Format::Gzip => Box::new(bufread::MultiGzDecoder::new(packed)),
            Format::Zlib => Box::new(bufread::ZlibDecoder::new(packed)),
            Format::Zstd => {
                let context = self.zstd.get_or_insert_with(DCtx::create);
                let ready = context
                    .reset(ResetDirective::SessionOnly)
                    .and_then(|_| context.set_parameter(DParameter::WindowLogMax(ZSTD_WINDOW_LOG)));
                ready.map_err(|code| io::Error::other(zstd::zstd_safe::get_error_name(code)))?;
                Box::new(zstd::stream::read::Decoder::with_context(packed, context))
            }
        })
    }
}
