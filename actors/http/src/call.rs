//! One request on a connection of its own, for a caller that is no processor.

use std::fs::File;
use std::io;
use std::path::Path;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use weirgate_core::content::{Claim, Stamp};
use weirgate_core::{Clock, Content, Context, Monitor, testing};

use crate::client::Client;
pub use crate::connection::Connection;
use crate::payload::Payload;
pub use crate::target::{Headers, Method, Target};

pub enum Body {
    Bytes(Vec<u8>),
    Json(Vec<u8>),
    File(Content),
}

impl Body {
    pub fn file(path: &Path) -> io::Result<Self> {
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let size = File::open(path)?.metadata()?.len();
        Ok(Self::File(Content::File(Claim::plain(path, Stamp { size, ..Stamp::default() }))))
    }
}

pub struct Answer {
    pub status: u16,
    /// That of a 2xx answer, cut off somewhere past 64 KiB. For any other, why it is a failure.
    pub body: Result<Vec<u8>, String>,
}

/// The error says why there was no whole answer.
pub async fn once(connection: &Connection, method: Method, mut target: Target, body: Body) -> Result<Answer, String> {
    if matches!(body, Body::Json(_)) {
        target.headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
    }
    let payload = match body {
        Body::Bytes(bytes) | Body::Json(bytes) => Payload::new(bytes, None, false),
        Body::File(file) => Payload::new(Vec::new(), Some((file, b"")), false),
    };
    let context = Context { monitor: Monitor::silent(Clock::system()), ..testing::context(Clock::system()) };
    let mut client = Client::new(connection, &context);
    let response = client.send(method, &target, &payload.map_err(|error| error.to_string())?).await?;
    let status = response.status();
    let body = match status.is_success() {
        true => client.read_start(response).await.map_err(|_| format!("the answer of {} broke off", connection.url)),
        false => Err(client.rejection(response).await.reason),
    };
    Ok(Answer { status: status.as_u16(), body })
}
