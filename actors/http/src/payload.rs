//! An outgoing body. It can be sent again, and a stored file in it is streamed.

use std::cell::Cell;
use std::io::{self, Cursor, Read};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzEncoder;
use hyper::body::{Frame, SizeHint};
use tokio::time::Instant;
use weirgate_core::Content;

/// Small, so that a slow link shows progress.
const CHUNK_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Payload {
    head: Bytes,
    /// A stored file, and what follows it.
    rest: Option<(Content, &'static [u8])>,
    is_compressed: bool,
}

impl Payload {
    pub fn new(head: Vec<u8>, rest: Option<(Content, &'static [u8])>, is_compressed: bool) -> io::Result<Self> {
        if rest.is_some() || !is_compressed {
            return Ok(Self { head: head.into(), rest, is_compressed });
        }
        // Compressed ahead, it has a length, which some servers insist on.
        let mut compressed = Vec::new();
        GzEncoder::new(&head[..], Compression::default()).read_to_end(&mut compressed)?;
        Ok(Self { head: compressed.into(), rest, is_compressed })
    }

    pub fn is_compressed(&self) -> bool {
        self.is_compressed
    }

    pub fn open(&self) -> io::Result<Body> {
        let Some((file, tail)) = &self.rest else {
            return Ok(Body { bytes: self.head.clone(), length: Some(self.head.len() as u64), ..Body::empty() });
        };
        let plain = Cursor::new(self.head.clone()).chain(file.reader()?).chain(*tail);
        let (stream, length): (Box<dyn Read>, _) = match self.is_compressed {
            true => (Box::new(GzEncoder::new(plain, Compression::default())), None),
            false => (Box::new(plain), Some((self.head.len() + tail.len()) as u64 + file.size())),
        };
        Ok(Body { stream: Some(stream), length, ..Body::empty() })
    }
}

pub struct Body {
    bytes: Bytes,
    stream: Option<Box<dyn Read>>,
    length: Option<u64>,
    /// When the connection last took a chunk.
    pub progress: Rc<Cell<Instant>>,
}

impl Body {
    pub fn empty() -> Self {
        Self { bytes: Bytes::new(), stream: None, length: Some(0), progress: Rc::new(Cell::new(Instant::now())) }
    }
}

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, _: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let body = self.get_mut();
        body.progress.set(Instant::now());
        let chunk = match &mut body.stream {
            Some(stream) => {
                let mut chunk = Vec::with_capacity(CHUNK_BYTES);
                stream.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)?;
                chunk.into()
            }
            None => body.bytes.split_to(body.bytes.len().min(CHUNK_BYTES)),
        };
        Poll::Ready((!chunk.is_empty()).then(|| Ok(Frame::data(chunk))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_none() && self.bytes.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map(SizeHint::with_exact).unwrap_or_default()
    }
}
