//! Turns an incoming body into contents. A large one is streamed to disk, under a limit both as sent and inflated.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use flate2::read::MultiGzDecoder;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use weirgate_core::{ByteSize, Content, Importer, Map, Record};

use crate::{flowfile, header_text};

/// A plain body up to this size is handled on the flow's thread.
const SMALL_BYTES: usize = 64 << 10;
/// Other bodies take turns, since each needs a thread and may hold much memory.
const TURNS: usize = 4;
/// What the small FlowFiles of one body may take in memory.
const MAX_HELD_BYTES: u64 = 16 << 20;

pub struct Unpacked {
    pub parts: Vec<(Content, Map)>,
    /// Keep it until the parts are stored.
    pub turn: Option<OwnedSemaphorePermit>,
}

pub struct Unpacker {
    importer: Importer,
    limit: u64,
    /// How long the sender may be silent.
    patience: Duration,
    turns: Arc<Semaphore>,
}

impl Unpacker {
    pub fn new(importer: &Importer, max_body: ByteSize, patience: Duration) -> Self {
        let (limit, turns) = (max_body.0.min(importer.limit), Arc::new(Semaphore::new(TURNS)));
        Self { importer: importer.clone(), limit, patience, turns }
    }

    pub async fn unpack(&self, headers: &HeaderMap, body: Incoming) -> io::Result<Unpacked> {
        let (is_gzip, is_flowfile) = (is_gzip(headers)?, is_flowfile(headers));
        let declared = body.size_hint().lower();
        if declared > self.limit {
            return Err(too_large(self.limit));
        }
        let mut chunks = Chunks { body, unpacker: self, total: 0 };
        let mut head = Vec::with_capacity(declared.min(SMALL_BYTES as u64) as usize);
        while !is_gzip && !is_flowfile && head.len() <= SMALL_BYTES {
            match chunks.next().await? {
                Some(chunk) => head.extend_from_slice(&chunk),
                None => return Ok(Unpacked { parts: vec![(head.into(), Map::default())], turn: None }),
            }
        }
        let turn = timeout(self.patience, self.turns.clone().acquire_owned()).await.ok().and_then(Result::ok);
        let turn =
            turn.ok_or_else(|| io::Error::new(ErrorKind::ResourceBusy, "too many large bodies are under way"))?;
        let (sender, rest) = mpsc::channel(4);
        let (importer, limit) = (self.importer.clone(), self.limit);
        let work = tokio::task::spawn_blocking(move || {
            let sent = Relay { chunk: head.into(), rest };
            let plain: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(sent)) } else { Box::new(sent) };
            let plain = Capped { inner: plain, total: 0, limit };
            match is_flowfile {
                true => read_flowfiles(BufReader::new(plain), &importer, limit),
                false => Ok(vec![(importer.import(plain, declared)?, Map::default())]),
            }
        });
        while let Some(chunk) = chunks.next().await? {
            if sender.send(chunk).await.is_err() {
                break;
            }
        }
        drop(sender);
        let parts = work.await??;
        let is_large = parts.iter().map(held_bytes).sum::<u64>() > SMALL_BYTES as u64;
        Ok(Unpacked { parts, turn: is_large.then_some(turn) })
    }
}

fn is_gzip(headers: &HeaderMap) -> io::Result<bool> {
    let encoding = headers.get(CONTENT_ENCODING).map(|name| header_text(name).to_ascii_lowercase());
    match encoding.as_deref() {
        // NiFi's own client announces compression with a header of its own.
        None | Some("" | "identity") => Ok(headers.get("flowfile-gzipped").is_some_and(|flag| flag == "true")),
        Some("gzip" | "x-gzip") => Ok(true),
        Some(_) => Err(io::Error::new(ErrorKind::Unsupported, "the only Content-Encoding that is read is gzip")),
    }
}

pub fn is_flowfile(headers: &HeaderMap) -> bool {
    let is_it =
        |text: &str| text.split(';').next().is_some_and(|it| it.trim().eq_ignore_ascii_case(flowfile::MEDIA_TYPE));
    headers.get(CONTENT_TYPE).is_some_and(|media_type| is_it(&header_text(media_type)))
}

fn read_flowfiles(mut stream: impl BufRead, importer: &Importer, limit: u64) -> io::Result<Vec<(Content, Map)>> {
    let (mut parts, mut held) = (Vec::new(), 0);
    while let Some((attributes, length)) = flowfile::read_head(&mut stream)? {
        if length > limit {
            return Err(too_large(limit));
        }
        let part = (importer.import(stream.by_ref().take(length), length)?, attributes);
        if part.0.size() < length {
            return Err(flowfile::cut_short());
        }
        held += held_bytes(&part);
        if held > MAX_HELD_BYTES && !parts.is_empty() {
            return Err(io::Error::new(ErrorKind::FileTooLarge, "there are too many FlowFiles; send fewer at a time"));
        }
        parts.push(part);
    }
    Ok(parts)
}

fn held_bytes((content, attributes): &(Content, Map)) -> u64 {
    (size_of::<Record>() + attributes.size()) as u64
        + if matches!(content, Content::File(_)) { 0 } else { content.size() }
}

fn too_large(limit: u64) -> io::Error {
    io::Error::new(ErrorKind::FileTooLarge, format!("the body is over the limit of {}", ByteSize(limit)))
}

struct Chunks<'a> {
    body: Incoming,
    unpacker: &'a Unpacker,
    total: u64,
}

impl Chunks<'_> {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        if self.body.is_end_stream() {
            return Ok(None);
        }
        let frame = timeout(self.unpacker.patience, self.body.frame()).await;
        let frame = frame.map_err(|_| io::Error::new(ErrorKind::TimedOut, "the body stopped coming"))?.transpose();
        let frame = frame.map_err(|_| io::Error::new(ErrorKind::InvalidData, "the body is cut short or malformed"))?;
        let chunk = frame.map(|frame| frame.into_data().unwrap_or_default());
        self.total += chunk.as_ref().map_or(0, Bytes::len) as u64;
        if self.total > self.unpacker.limit { Err(too_large(self.unpacker.limit)) } else { Ok(chunk) }
    }
}

/// Reads on a blocking thread what arrives on the flow's.
struct Relay {
    chunk: Bytes,
    rest: mpsc::Receiver<Bytes>,
}

impl Read for Relay {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(next) = self.rest.blocking_recv() else { return Ok(0) };
            self.chunk = next;
        }
        (&mut self.chunk).reader().read(buffer)
    }
}

struct Capped {
    inner: Box<dyn Read>,
    total: u64,
    limit: u64,
}

impl Read for Capped {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Only inflating can fail.
        let invalid = |error| io::Error::new(ErrorKind::InvalidData, format!("the body is not valid gzip: {error}"));
        let read = self.inner.read(buffer).map_err(invalid)?;
        self.total += read as u64;
        if self.total > self.limit { Err(too_large(self.limit)) } else { Ok(read) }
    }
}
