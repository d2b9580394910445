//! One request at a time on each bus, whoever makes it.

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};
use weirgate_core::Context;
use weirgate_net::dial::{self, Socket};

use super::pdu::{Frame, Request};
use super::rtu::{self, Heard, Timing};
use super::{Connection, Table, Url, tcp};
use crate::pool::{Lease, Pool};
use crate::serial::{Link, Ports};

#[derive(Clone, Debug, PartialEq)]
pub enum Fault {
    /// No unit can be reached.
    Down(String),
    Silent(String),
    /// The unit answered with this exception.
    Refused(u8),
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Down(reason) | Self::Silent(reason) => formatter.write_str(reason),
            Self::Refused(code) => {
                let meanings =
                    ["illegal function", "illegal address", "illegal value", "device failure", "still working", "busy"];
                let meaning = meanings.get(usize::from(*code).wrapping_sub(1)).unwrap_or(&"unknown");
                write!(formatter, "exception {code} ({meaning})")
            }
        }
    }
}

impl std::error::Error for Fault {}

/// What the user whose turn it is holds. A request may be given up at any point, and leaves this true.
#[derive(Default)]
struct Turn {
    /// Only one on which no Modbus TCP answer is outstanding.
    socket: Option<TcpStream>,
    transaction: u16,
    /// The RTU units that may still answer an earlier request.
    behind: HashSet<u8>,
}

enum Way {
    Serial(Link),
    Network(Url),
}

pub struct Bus {
    settings: Connection,
    way: Way,
    turns: Rc<Pool<Mutex<Turn>>>,
    lease: Option<Lease<Mutex<Turn>>>,
}

impl Bus {
    /// One that shares nothing with a flow.
    pub fn alone(settings: Connection) -> Self {
        Self::pooled(settings, Rc::default(), Rc::default())
    }

    pub(crate) fn new(settings: &Connection, context: &Context) -> Self {
        Self::pooled(settings.clone(), context.pool(), context.pool())
    }

    fn pooled(settings: Connection, ports: Rc<Ports>, turns: Rc<Pool<Mutex<Turn>>>) -> Self {
        let way = match settings.serial() {
            Some(serial) => Way::Serial(Link::new(serial, "modbus", ports)),
            None => Way::Network(settings.url.clone().expect("a connection has a device or an address")),
        };
        Self { settings, way, turns, lease: None }
    }

    /// Gives a word for each register or bit. `count` is at most the table's [limit](Table::limit).
    pub async fn read(&mut self, unit: u8, table: Table, address: u16, count: u16) -> Result<Vec<u16>, Fault> {
        self.ask(unit, &Request::read(table, address, count)).await
    }

    pub(crate) async fn ask(&mut self, unit: u8, request: &Request) -> Result<Vec<u16>, Fault> {
        request.decode(&self.exchange(unit, request).await?).map_err(|code| match code {
            0x0A | 0x0B => Fault::Silent(format!("its gateway cannot reach it (exception {code})")),
            _ => Fault::Refused(code),
        })
    }

    async fn exchange(&mut self, unit: u8, request: &Request) -> Result<Frame, Fault> {
        let Self { settings, way, turns, lease } = self;
        let down = |error: anyhow::Error| Fault::Down(format!("{error:#}"));
        let name = match way {
            Way::Serial(link) => link.wire().map_err(down).map(|_| link.name().to_owned())?,
            Way::Network(_) => settings.to_string(),
        };
        lease.take_if(|lease| lease.name() != name);
        let turn = &mut *lease.get_or_insert_with(|| turns.lease(&name)).lock().await;
        let mut timing =
            Timing { byte: Duration::ZERO, pause: settings.pause.unwrap_or_default().0, timeout: settings.timeout.0 };
        let silent = |heard| match heard {
            0 => Fault::Silent(format!("no answer in {}", settings.timeout)),
            _ => Fault::Silent("what it sent is no answer; check the baud rate, the parity and the wiring".into()),
        };
        let url = match way {
            Way::Network(url) => &*url,
            Way::Serial(link) => {
                timing.byte = link.settings.byte_time();
                let heard = turn.ask_rtu(&mut link.wire().map_err(down)?, unit, request, timing).await;
                return heard.map_err(|error| Fault::Down(format!("cannot use {settings}: {error}")))?.map_err(silent);
            }
        };
        loop {
            let (is_fresh, mut socket) = match turn.socket.take() {
                Some(socket) => (false, socket),
                None => (true, connect(url, settings).await?),
            };
            let heard = match url.is_rtu {
                true => turn.ask_rtu(&mut socket, unit, request, timing).await,
                false => turn.ask_tcp(&mut socket, unit, request, timing).await,
            };
            match heard {
                Ok(heard) => {
                    // After silence the connection itself may be dead, and only a new one would tell.
                    turn.socket = heard.is_ok().then_some(socket);
                    return heard.map_err(silent);
                }
                // Many devices close a connection that has been idle.
                Err(_) if !is_fresh => {}
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    return Err(Fault::Silent(error.to_string()));
                }
                Err(_) => return Err(Fault::Silent("it closed the connection".into())),
            }
        }
    }
}

async fn connect(url: &Url, settings: &Connection) -> Result<TcpStream, Fault> {
    let connected = async { timeout(settings.timeout.0 * 3, dial::connect(&url.host, url.port)).await? }.await;
    connected.map_err(|error| Fault::Down(format!("cannot reach {settings}: {error}")))
}

impl Turn {
    async fn ask_rtu(
        &mut self,
        line: &mut dyn Socket,
        unit: u8,
        request: &Request,
        timing: Timing,
    ) -> io::Result<Heard> {
        let was_behind = !self.behind.insert(unit);
        let heard = rtu::ask(line, unit, request, timing, was_behind).await?;
        if heard.is_ok() && (request.is_read() || !was_behind) {
            self.behind.remove(&unit);
        }
        Ok(heard)
    }

    async fn ask_tcp(
        &mut self,
        socket: &mut TcpStream,
        unit: u8,
        request: &Request,
        timing: Timing,
    ) -> io::Result<Heard> {
        if !timing.pause.is_zero() {
            sleep(timing.pause).await;
        }
        self.transaction = self.transaction.wrapping_add(1);
        let answer = timeout(timing.timeout, tcp::ask(socket, self.transaction, unit, request)).await;
        Ok(answer.ok().transpose()?.ok_or(0))
    }
}
