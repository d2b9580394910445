//! The two brokers that a forwarder talks to. They know just enough MQTT not to be the bottleneck.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use crate::readings;

/// How many messages the sending broker leaves unacknowledged.
const WINDOW: usize = 1000;
/// Mosquitto waits up to 30 s before it connects again.
const STALL: Duration = Duration::from_secs(90);

#[derive(Default)]
pub struct Tally {
    pub is_subscribed: bool,
    pub is_uplink_down: bool,
    /// The readings that may be sent, were sent, and were acknowledged.
    pub offered: usize,
    sent: usize,
    pub taken: usize,
    /// When each reading arrived, counting only those that came in order.
    pub arrivals: Vec<Instant>,
    last_number: Option<usize>,
    /// Repeated, or out of order.
    pub astray: usize,
}

pub struct Ends {
    pub sender_port: u16,
    pub uplink_port: u16,
    readings: Vec<String>,
    tally: Mutex<Tally>,
    changed: Condvar,
}

impl Ends {
    pub fn start(readings: Vec<String>) -> Arc<Self> {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [sender_port, uplink_port] = listeners.each_ref().map(|listener| listener.local_addr().unwrap().port());
        let ends =
            Arc::new(Self { sender_port, uplink_port, readings, tally: Mutex::default(), changed: Condvar::new() });
        for (listener, is_uplink) in listeners.into_iter().zip([false, true]) {
            let ends = Arc::downgrade(&ends);
            thread::spawn(move || {
                for (socket, ends) in listener.incoming().flatten().map_while(|socket| Some((socket, ends.upgrade()?)))
                {
                    if !(is_uplink && ends.tally().is_uplink_down) {
                        thread::spawn(move || ends.serve(socket, is_uplink));
                    }
                }
            });
        }
        ends
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap()
    }

    pub fn offer(&self, more: usize) {
        self.tally().offered += more;
        self.changed.notify_all();
    }

    /// Gives the time at which `figure` reached `goal`.
    pub fn wait_for(&self, goal: usize, figure: impl Fn(&Tally) -> usize) -> Instant {
        let mut progress = (0, Instant::now());
        loop {
            match figure(&self.tally()) {
                reached if reached >= goal => return Instant::now(),
                reached if reached > progress.0 => progress = (reached, Instant::now()),
                reached => assert!(progress.1.elapsed() < STALL, "the forwarder has stalled at {reached} of {goal}"),
            }
            thread::sleep(Duration::from_millis(2));
        }
    }

    fn serve(self: Arc<Self>, socket: TcpStream, is_uplink: bool) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let mut input = BufReader::with_capacity(1 << 18, socket.try_clone()?);
        let output = Arc::new(Mutex::new(BufWriter::with_capacity(1 << 18, socket)));
        let (mut body, mut answers, mut properties) = (Vec::new(), Vec::new(), &[][..]);
        loop {
            match read_packet(&mut input, &mut body)? >> 4 {
                1 => {
                    properties = if body[6] == 5 { &[0] } else { &[] };
                    answers.extend([&[0x20, 2 + properties.len() as u8, 0, 0], properties].concat());
                }
                3 => {
                    let id = 2 + usize::from(u16::from_be_bytes([body[0], body[1]]));
                    answers.extend([0x40, 2, body[id], body[id + 1]]);
                    self.note_arrival(readings::number_in(&body[id + 2..]));
                }
                4 => self.tally().taken += 1,
                8 => {
                    let mut out = output.lock().unwrap();
                    out.write_all(&[&[0x90, 3 + properties.len() as u8, body[0], body[1]], properties, &[1]].concat())?;
                    if !is_uplink && !std::mem::replace(&mut self.tally().is_subscribed, true) {
                        let (ends, output) = (self.clone(), output.clone());
                        thread::spawn(move || ends.send(&output, properties));
                    }
                }
                10 => answers.extend([0xB0, 2, body[0], body[1]]),
                12 => answers.extend([0xD0, 0]),
                _ => {}
            }
            if input.buffer().is_empty() || answers.len() > 1000 {
                self.changed.notify_all();
                // The sending thread may be stuck in a write, and its acknowledgements must still be read.
                if let Ok(mut out) =
                    if answers.is_empty() { output.try_lock().map_err(drop) } else { output.lock().map_err(drop) }
                {
                    out.write_all(&std::mem::take(&mut answers))?;
                    out.flush()?;
                }
            }
        }
    }

    fn note_arrival(&self, number: usize) {
        let tally = &mut *self.tally();
        if Some(number) > tally.last_number {
            tally.last_number = Some(number);
            tally.arrivals.push(Instant::now());
        } else {
            tally.astray += 1;
        }
    }

    fn send(&self, output: &Mutex<BufWriter<TcpStream>>, properties: &[u8]) -> io::Result<()> {
        let limit = |tally: &Tally| tally.offered.min(tally.taken + WINDOW);
        while self.tally().sent < self.readings.len() {
            let mut tally = self.changed.wait_while(self.tally(), |tally| tally.sent >= limit(tally)).unwrap();
            let numbers = tally.sent..limit(&tally);
            tally.sent = numbers.end;
            drop(tally);
            let mut out = output.lock().unwrap();
            for number in numbers {
                let (topic, payload) = (format!("meters/m{:02}", number % 40), self.readings[number].as_bytes());
                let mut length = 4 + topic.len() + properties.len() + payload.len();
                out.write_all(&[0x32])?;
                while length > 0x7F {
                    out.write_all(&[length as u8 | 0x80])?;
                    length >>= 7;
                }
                let id = (number % 65_535 + 1) as u16;
                let parts =
                    [&[length as u8, 0, topic.len() as u8], topic.as_bytes(), &id.to_be_bytes(), properties, payload];
                parts.into_iter().try_for_each(|part| out.write_all(part))?;
            }
            out.flush()?;
        }
        Ok(())
    }
}

/// Gives the first byte.
fn read_packet(input: &mut impl Read, body: &mut Vec<u8>) -> io::Result<u8> {
    let mut byte = || {
        let mut byte = [0];
        input.read_exact(&mut byte).map(|()| byte[0])
    };
    let (first, mut length) = (byte()?, 0);
    for shift in [0, 7, 14, 21] {
        let digit = byte()?;
        length |= usize::from(digit & 0x7F) << shift;
        if digit < 0x80 {
            break;
        }
    }
    body.resize(length, 0);
    input.read_exact(body).map(|()| first)
}
