//! MQTT and HTTP.

use weirgate_http::parsers::{read_head, write_head};
use weirgate_mqtt::Version;
use weirgate_mqtt::parsers::{
    Header, PublishHead, Reason, Welcome, read_properties, take_properties, take_topic_and_id,
};
use weirgate_mqtt::topic::{self, Filter};

use super::{Harness, owned};

pub const ALL: &[Harness] = &[
    Harness::new("mqtt_packet", packet, || {
        owned([
            b"\x32\x1E\0\x03a/b\0\x07\x14\x01\x01\x02\0\0\0\x09\x03\0\x01t\x0B\x05\x26\0\x01k\0\x01vhi",
            b"\x20\x0E\x01\0\x0B\x21\0\x14\x22\0\x0A\x27\0\0\x10\0",
            b"\x40\x09\0\x07\x87\x05\x1F\0\x02no",
        ])
    }),
    Harness::new("mqtt_topic", topic, || owned([b"tele/{device}/#\ntele/+/a\ntele/7/a", b"$share/g/+/b\n#\n$SYS/b"])),
    Harness::new("flowfile", flowfile, || {
        owned([b"NiFiFF3\0\x02\0\x01k\0\x01v\0\x04path\xFF\xFF\0\0\0\x02./\0\0\0\0\0\0\0\x02hi"])
    }),
];

fn packet(input: &[u8]) {
    let Ok(Some(header)) = Header::read(input) else { return };
    let Some(packet) = input.get(..header.size + header.body_size) else { return };
    _ = Reason::read(packet.get(header.size + 2..).unwrap_or_default()).to_string();
    for version in [Version::V3, Version::V5] {
        _ = Welcome::read(packet, header, version);
        let Some((topic, id, mut properties, payload)) = publish(packet, version) else { continue };
        // Only a broker sends these.
        properties.subscription_identifiers.clear();
        let head = PublishHead { topic, id: Some(id), retain: header.retain(), properties: Some(&properties) };
        let mut written = Vec::new();
        let size = head.write(&mut written, version, payload.len() as u64).unwrap();
        written.extend(payload);
        assert_eq!(size, written.len() as u64);
        assert_eq!(publish(&written, version), Some((topic, id, properties, payload)));
    }
}

fn publish(packet: &[u8], version: Version) -> Option<(&str, u16, weirgate_mqtt::Properties, &[u8])> {
    let header = Header::read(packet).ok()??;
    let mut body = &packet[header.size..];
    let (topic, id) = take_topic_and_id(&mut body, header)?;
    let properties = read_properties(take_properties(&mut body, version)?)?;
    Some((str::from_utf8(topic).ok()?, id, properties, body))
}

/// Two filters and a topic, a line each.
fn topic(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let [one, other, name] = text.splitn(3, '\n').collect::<Vec<_>>()[..] else { return };
    let (Ok(one), Ok(other), Ok(())) = (one.parse::<Filter>(), other.parse::<Filter>(), topic::check_name(name)) else {
        return;
    };
    assert_eq!(one.overlaps(&other), other.overlaps(&one));
    if other.matches(name) {
        assert_eq!(other.captures(name).count(), other.capture_names().count());
        assert!(if one.matches(name) { one.overlaps(&other) } else { !one.covers(&other) });
    }
}

fn flowfile(mut input: &[u8]) {
    let Ok(Some((attributes, size))) = read_head(&mut input) else { return };
    let mut written = Vec::new();
    write_head(&attributes, size, &mut written);
    assert_eq!(read_head(&mut &written[..]).unwrap(), Some((attributes, size)));
}
