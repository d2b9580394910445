//! Packets as bytes. rumqttc writes CONNECT, SUBSCRIBE, UNSUBSCRIBE and properties, and reads CONNACK.
//!
//! PUBLISH and the acknowledgements are framed here. rumqttc's codec allocates for each one, fails on reason codes that
//! real brokers send, and misreads a PUBLISH with several subscription identifiers.

use std::fmt;

use anyhow::{Result, anyhow, bail, ensure};
use bytes::{Buf, Bytes, BytesMut};
use rumqttc::mqttbytes::{self as v3_codec, v4 as v3};
use rumqttc::v5::mqttbytes::{self as v5_codec, v5};

use crate::link::{Retained, Terms};
use crate::{Connection, Properties, Qos, Version};

pub const CONNACK: u8 = 0x20;
pub const PUBLISH: u8 = 0x30;
pub const PUBACK: u8 = 0x40;
pub const PUBREC: u8 = 0x50;
pub const PUBREL: u8 = 0x60;
pub const PUBCOMP: u8 = 0x70;
pub const SUBACK: u8 = 0x90;
pub const UNSUBACK: u8 = 0xB0;
pub const PINGREQ: u8 = 0xC0;
pub const PINGRESP: u8 = 0xD0;
pub const DISCONNECT: u8 = 0xE0;

/// The most that a packet's length field can say.
pub const MAX_BODY: u64 = 268_435_455;
/// How many messages a broker may send before the first is acknowledged. Each fsync serves at most this many.
pub const RECEIVE_MAXIMUM: u16 = 4096;

/// The start of a packet.
#[derive(Clone, Copy)]
pub struct Header {
    first: u8,
    pub size: usize,
    pub body_size: usize,
}

impl Header {
    /// Gives nothing until the header is whole.
    pub fn read(bytes: &[u8]) -> Result<Option<Self>> {
        let Some((first, mut rest)) = bytes.split_first() else { return Ok(None) };
        let body_size = take_varint(&mut rest);
        ensure!(body_size.is_some() || bytes.len() < 5, "the answer is not MQTT");
        Ok(body_size.map(|body_size| Self { first: *first, size: bytes.len() - rest.len(), body_size }))
    }

    pub fn kind(self) -> u8 {
        self.first & 0xF0
    }

    pub fn qos(self) -> u8 {
        self.first >> 1 & 3
    }

    pub fn is_resent(self) -> bool {
        self.first & 8 != 0
    }

    pub fn retain(self) -> bool {
        self.first & 1 != 0
    }
}

fn take_varint(bytes: &mut &[u8]) -> Option<usize> {
    let mut value = 0;
    for shift in [0, 7, 14, 21] {
        let byte = bytes.try_get_u8().ok()?;
        value |= usize::from(byte & 0x7F) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn take_sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let size = bytes.try_get_u16().ok()?;
    bytes.split_off(..usize::from(size))
}

fn take_string(bytes: &mut &[u8]) -> Option<String> {
    take_sized(bytes).map(|text| String::from_utf8_lossy(text).into_owned())
}

/// Takes the block of properties, which 3.1.1 does not have.
pub fn take_properties<'a>(bytes: &mut &'a [u8], version: Version) -> Option<&'a [u8]> {
    let size = if version == Version::V5 { take_varint(bytes)? } else { 0 };
    bytes.split_off(..size)
}

/// Takes a PUBLISH's topic and its packet id, which is 0 at QoS 0.
pub fn take_topic_and_id<'a>(body: &mut &'a [u8], header: Header) -> Option<(&'a [u8], u16)> {
    Some((take_sized(body)?, if header.qos() > 0 { body.try_get_u16().ok()? } else { 0 }))
}

pub fn read_properties(mut block: &[u8]) -> Option<Properties> {
    let (mut properties, block) = (Properties::default(), &mut block);
    while let Ok(kind) = block.try_get_u8() {
        match kind {
            0x01 => properties.payload_format_indicator = Some(block.try_get_u8().ok()?),
            0x02 => properties.message_expiry_interval = Some(block.try_get_u32().ok()?),
            0x03 => properties.content_type = Some(take_string(block)?),
            0x08 => properties.response_topic = Some(take_string(block)?),
            0x09 => properties.correlation_data = Some(Bytes::copy_from_slice(take_sized(block)?)),
            0x0B => properties.subscription_identifiers.push(take_varint(block)?),
            0x23 => properties.topic_alias = Some(block.try_get_u16().ok()?),
            0x26 => properties.user_properties.push((take_string(block)?, take_string(block)?)),
            _ => return None,
        }
    }
    Some(properties)
}

/// A reason code, with the words that a broker may add to it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reason {
    pub code: u8,
    words: Option<Box<str>>,
}

impl Reason {
    pub const NO_SUBSCRIBERS: u8 = 0x10;
    pub const TAKEN_OVER: u8 = 0x8E;
    pub const TOO_LARGE: u8 = 0x95;

    pub fn of(code: u8) -> Self {
        Self { code, words: None }
    }

    /// Reads the end of a PUBACK, CONNACK or DISCONNECT, any part of which may be left out.
    pub fn read(mut tail: &[u8]) -> Self {
        let code = tail.try_get_u8().unwrap_or_default();
        Self { code, words: take_properties(&mut tail, Version::V5).and_then(Self::find_words) }
    }

    fn find_words(mut block: &[u8]) -> Option<Box<str>> {
        loop {
            match block.try_get_u8().ok()? {
                0x1F => {
                    return Some(take_string(&mut block)?.chars().filter(|it| !it.is_control()).take(200).collect());
                }
                0x1C => take_sized(&mut block)?,
                0x26 => take_sized(&mut block).and(take_sized(&mut block))?,
                _ => return None,
            };
        }
    }

    pub fn is_refusal(&self) -> bool {
        self.code >= 0x80
    }

    /// It speaks of the broker's state, whatever was sent.
    pub fn is_passing(&self) -> bool {
        matches!(self.code, 0x88 | 0x89 | 0x8B | 0x8D | 0x8E | 0x91 | 0x93 | 0x96..=0x98 | 0x9C | 0x9D | 0x9F | 0xA0)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let meaning = match self.code {
            0x00 => "normal disconnection",
            0x01 | 0x84 => "unsupported protocol version; try the other `version`, 5 or 3.1.1",
            0x02 | 0x85 => "the client id is not accepted; set `client_id`",
            0x03 | 0x88 => "server unavailable",
            0x04 | 0x86 => "bad user name or password",
            0x05 | 0x87 => "not authorized",
            0x81 => "malformed packet",
            0x82 => "protocol error",
            0x89 => "server busy",
            0x8A => "banned",
            0x8B => "server shutting down",
            0x8D => "keep-alive timeout",
            0x8E => "session taken over",
            0x8F => "topic filter invalid",
            0x90 => "topic name invalid",
            0x91 => "packet id in use",
            0x93 => "too many messages in flight",
            0x95 => "packet too large",
            0x96 => "message rate too high; set `rate_limit`",
            0x97 => "quota exceeded",
            0x98 => "administrative action",
            0x99 => "payload format invalid",
            0x9A => "retain not supported",
            0x9B => "QoS not supported",
            0x9C | 0x9D => "use another server",
            0x9E => "shared subscriptions not supported",
            0x9F => "connection rate exceeded",
            0xA0 => "maximum connect time",
            0xA2 => "wildcard subscriptions not supported",
            _ => "no reason given",
        };
        write!(formatter, "{meaning} (0x{:02X})", self.code)?;
        self.words.iter().try_for_each(|words| write!(formatter, ": {words}"))
    }
}

/// What a broker's CONNACK grants.
#[derive(Clone, Copy, Debug)]
pub struct Welcome {
    pub session_present: bool,
    pub window: u16,
    pub max_qos: Qos,
    pub can_retain: bool,
    pub can_tag: bool,
    pub max_packet: u64,
    pub aliases: u16,
    pub keep_alive: Option<u16>,
}

impl Welcome {
    pub fn read(packet: &[u8], header: Header, version: Version) -> Result<Self> {
        let [flags, tail @ ..] = &packet[header.size..] else { bail!("the answer is not MQTT") };
        // Read first, since a 3.1.1 broker refuses an MQTT 5 client in its own dialect.
        let reason = Reason::read(tail);
        ensure!(reason.code == 0, "the broker refused the connection: {reason}");
        let mut properties = None;
        if version == Version::V5 && tail.len() > 1 {
            let Ok(v5::Packet::ConnAck(connack)) = v5::Packet::read(&mut packet.into(), None) else {
                bail!("the broker sent a malformed CONNACK");
            };
            properties = connack.properties;
        }
        let granted = properties.as_ref();
        Ok(Self {
            session_present: flags & 1 != 0,
            window: granted.and_then(|it| it.receive_max).unwrap_or(u16::MAX).max(1),
            max_qos: if granted.and_then(|it| it.max_qos) == Some(0) { Qos::AtMostOnce } else { Qos::AtLeastOnce },
            can_retain: granted.and_then(|it| it.retain_available) != Some(0),
            can_tag: version == Version::V5 && granted.and_then(|it| it.subscription_identifiers_available) != Some(0),
            max_packet: granted.and_then(|it| it.max_packet_size).map_or(MAX_BODY, u64::from).min(MAX_BODY),
            aliases: granted.and_then(|it| it.topic_alias_max).unwrap_or_default(),
            keep_alive: granted.and_then(|it| it.server_keep_alive).filter(|seconds| *seconds > 0),
        })
    }
}

fn append<T, E: fmt::Display>(out: &mut Vec<u8>, write: impl FnOnce(&mut BytesMut) -> Result<T, E>) -> Result<()> {
    let mut packet = BytesMut::new();
    write(&mut packet).map_err(|error| anyhow!("cannot encode a packet: {error}"))?;
    out.extend_from_slice(&packet);
    Ok(())
}

fn v3_qos(qos: Qos) -> v3_codec::QoS {
    if qos == Qos::AtMostOnce { v3_codec::QoS::AtMostOnce } else { v3_codec::QoS::AtLeastOnce }
}

fn v5_qos(qos: Qos) -> v5_codec::QoS {
    if qos == Qos::AtMostOnce { v5_codec::QoS::AtMostOnce } else { v5_codec::QoS::AtLeastOnce }
}

pub fn write_connect(out: &mut Vec<u8>, settings: &Connection, client_id: &str, password: &str) -> Result<()> {
    let username = settings.username.as_deref().unwrap_or_default();
    let (keep_alive, clean) = (settings.keep_alive().as_secs() as u16, !settings.is_persistent());
    let will = settings.will.as_ref();
    if settings.version == Version::V3 {
        let last_will = will.map(|it| v3::LastWill::new(&it.topic, it.content.clone(), v3_qos(it.qos), it.retain));
        let login = Some(v3::Login::new(username, password));
        let connect = v3::Connect { keep_alive, clean_session: clean, last_will, login, ..v3::Connect::new(client_id) };
        return append(out, |packet| connect.write(packet));
    }
    // No Maximum Packet Size: a broker would drop larger messages unseen.
    let properties = Some(v5::ConnectProperties {
        session_expiry_interval: Some(settings.session_expiry.0.as_secs_f64().ceil() as u32),
        receive_maximum: Some(RECEIVE_MAXIMUM),
        ..v5::ConnectProperties::new()
    });
    let will = will.map(|it| v5::LastWill::new(&it.topic, it.content.clone(), v5_qos(it.qos), it.retain, None));
    let connect = v5::Connect { keep_alive, client_id: client_id.into(), clean_start: clean, properties };
    append(out, |packet| connect.write(&will, &Some(v5::Login::new(username, password)), packet))
}

pub fn write_subscribe(out: &mut Vec<u8>, version: Version, id: u16, terms: &Terms, retained: Retained) -> Result<()> {
    if version == Version::V3 {
        let subscribe = v3::Subscribe { pkid: id, ..v3::Subscribe::new(&terms.filter, v3_qos(terms.qos)) };
        return append(out, |packet| subscribe.write(packet));
    }
    let retain_forward_rule = match retained {
        Retained::Never => v5::RetainForwardRule::Never,
        Retained::Once => v5::RetainForwardRule::OnNewSubscribe,
        Retained::Always => v5::RetainForwardRule::OnEverySubscribe,
    };
    let (path, qos) = (terms.filter.clone(), v5_qos(terms.qos));
    let filters = vec![v5::Filter { path, qos, nolocal: terms.no_local, preserve_retain: true, retain_forward_rule }];
    let properties =
        terms.tagged.then(|| v5::SubscribeProperties { id: Some(terms.tag()), user_properties: Vec::new() });
    append(out, |packet| v5::Subscribe { pkid: id, filters, properties }.write(packet))
}

pub fn write_unsubscribe(out: &mut Vec<u8>, version: Version, id: u16, filter: &str) -> Result<()> {
    match version {
        Version::V3 => append(out, |packet| v3::Unsubscribe { pkid: id, topics: vec![filter.into()] }.write(packet)),
        Version::V5 => {
            append(out, |packet| v5::Unsubscribe { pkid: id, ..v5::Unsubscribe::new(filter, None) }.write(packet))
        }
    }
}

/// A PUBACK, PUBREC or PUBCOMP, in the short form that both versions share.
pub fn write_ack(out: &mut Vec<u8>, kind: u8, id: u16) {
    let [high, low] = id.to_be_bytes();
    out.extend_from_slice(&[kind, 2, high, low]);
}

/// All of a PUBLISH but its payload.
pub struct PublishHead<'a> {
    pub topic: &'a str,
    /// `None` at QoS 0.
    pub id: Option<u16>,
    pub retain: bool,
    pub properties: Option<&'a Properties>,
}

impl PublishHead<'_> {
    /// Gives the size of the whole packet. `payload_size` is at most [`MAX_BODY`].
    pub fn write(&self, out: &mut Vec<u8>, version: Version, payload_size: u64) -> Result<u64> {
        let mut encoded = Vec::new();
        let properties: &[u8] = match (version, self.properties) {
            (Version::V3, _) => &[],
            (Version::V5, None) => &[0],
            (Version::V5, Some(properties)) => {
                append(&mut encoded, |block| properties.write(block)).map(|()| &encoded)?
            }
        };
        let start = out.len();
        let mut length = (2 + self.topic.len() + self.id.map_or(0, |_| 2) + properties.len()) as u64 + payload_size;
        out.push(PUBLISH | u8::from(self.id.is_some()) << 1 | u8::from(self.retain));
        while length >= 0x80 {
            out.push(length as u8 | 0x80);
            length >>= 7;
        }
        let [high, low] = (self.topic.len() as u16).to_be_bytes();
        out.extend_from_slice(&[length as u8, high, low]);
        out.extend_from_slice(self.topic.as_bytes());
        if let Some(id) = self.id {
            out.extend_from_slice(&id.to_be_bytes());
        }
        out.extend_from_slice(properties);
        Ok((out.len() - start) as u64 + payload_size)
    }
}
