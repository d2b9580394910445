//! An HTTP server that answers as a test tells it to, and keeps what it was sent.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::support::wait_for;

#[derive(Clone, Debug)]
pub struct Request {
    /// Such as `POST /path`.
    pub line: String,
    /// By their names in lower case.
    pub headers: HashMap<String, String>,
    /// Inflated, if it came in gzip.
    pub body: Vec<u8>,
    pub time: Instant,
    /// The status and any headers, such as `503 Busy\r\nRetry-After: 2`. If it is empty, none was given.
    pub answer: &'static str,
}

impl Request {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}

pub struct Mock {
    pub url: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Mock {
    /// `answer` is also told how many requests came before.
    pub fn start(answer: impl Fn(&Request, usize) -> &'static str + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { url: format!("http://{}", listener.local_addr().unwrap()), requests: Arc::default() };
        let (requests, answer) = (mock.requests.clone(), Arc::new(answer));
        let serve = move |socket: TcpStream| {
            let mut input = BufReader::new(&socket);
            while let Some(mut request) = read_request(&mut input) {
                let mut requests = requests.lock().unwrap();
                request.answer = answer(&request, requests.len());
                if !request.answer.is_empty() {
                    _ = (&socket)
                        .write_all(format!("HTTP/1.1 {}\r\nContent-Length: 4\r\n\r\nsaid", request.answer).as_bytes());
                }
                requests.push(request);
            }
        };
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let serve = serve.clone();
                std::thread::spawn(move || serve(socket));
            }
        });
        mock
    }

    /// All so far, once there are at least `count`.
    #[track_caller]
    pub fn requests(&self, count: usize) -> Vec<Request> {
        wait_for("enough requests have come", || {
            Some(self.requests.lock().unwrap().clone()).filter(|it| it.len() >= count)
        })
    }

    /// Those that were answered with 200.
    pub fn accepted(&self) -> Vec<Request> {
        self.requests(0).into_iter().filter(|request| request.answer.starts_with("200")).collect()
    }
}

fn read_line(input: &mut impl BufRead) -> Option<String> {
    input.lines().next()?.ok()
}

fn read_request(input: &mut impl BufRead) -> Option<Request> {
    let line = read_line(input)?.strip_suffix(" HTTP/1.1")?.into();
    let header = || read_line(input)?.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()));
    let headers: HashMap<_, _> = std::iter::from_fn(header).collect();
    let mut body = Vec::new();
    input
        .take(headers.get("content-length").map_or(0, |length| length.parse().unwrap()))
        .read_to_end(&mut body)
        .ok()?;
    while headers.contains_key("transfer-encoding") {
        let length = u64::from_str_radix(&read_line(input)?, 16).unwrap();
        input.take(length).read_to_end(&mut body).ok()?;
        read_line(input)?;
        if length == 0 {
            break;
        }
    }
    if headers.contains_key("content-encoding") {
        flate2::read::GzDecoder::new(&std::mem::take(&mut body)[..]).read_to_end(&mut body).ok()?;
    }
    Some(Request { line, headers, body, time: Instant::now(), answer: "" })
}

/// The attributes and content of each file in a FlowFile v3 stream whose lengths are all short.
pub fn flowfiles(mut stream: &[u8]) -> Vec<(HashMap<String, String>, Vec<u8>)> {
    let take = |stream: &mut &[u8], count: usize| stream.split_off(..count).unwrap().to_vec();
    let number =
        |stream: &mut &[u8], bytes| take(stream, bytes).iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte));
    let counted = |stream: &mut &[u8], bytes| {
        let length = number(stream, bytes);
        take(stream, length)
    };
    let mut files = Vec::new();
    while !stream.is_empty() {
        assert_eq!(take(&mut stream, 7), b"NiFiFF3");
        let count = number(&mut stream, 2);
        assert!(count > 0, "NiFi refuses a file with no attribute");
        let mut text = || String::from_utf8(counted(&mut stream, 2)).unwrap();
        let attributes = (0..count).map(|_| (text(), text())).collect();
        files.push((attributes, counted(&mut stream, 8)));
    }
    files
}
