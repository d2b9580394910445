//! The recipes in configs/, with only their addresses and periods changed.

use std::io::Write;
use std::time::Duration;

use serde_json::{Value, json};

use super::{Cable, Units};
use crate::support::{Agent, Authority, LOOPBACK, Mosquitto, Peer, recipe, text, wait_until};

fn next(peer: &mut Peer) -> (String, Value) {
    let message = peer.receive();
    let mut content: Value = serde_json::from_slice(&message.payload).unwrap();
    content.as_object_mut().unwrap().shift_remove("time");
    (text(&message.topic), content)
}

#[test]
fn solar_inverters_report_what_changed_and_take_limits_from_the_cloud() {
    let mut model = [0; 40];
    [(10, 2301), (13, 0xFFFF), (14, 4100), (16, 4999), (17, 0xFFFE), (24, 1), (25, 4464), (38, 4)]
        .into_iter()
        .for_each(|(at, word)| model[at] = word);
    let inverter = json!({ "holding": { "40069": model.to_vec(), "40232": [0, 0, 0, 0, 0], "40250": [0xFFFE] } });
    let (units, authority) = (Units::start("rtu", &json!({ "1": inverter })), Authority::new());
    authority.issue("broker", LOOPBACK).issue("device", LOOPBACK);
    let broker = Mosquitto::with(&format!("{}require_certificate true", Mosquitto::tls_options(&authority, "broker")));
    let mut agent = Agent::new(&recipe(
        "solar-to-aws.yaml",
        &[("device: /dev/ttyUSB0", &units.bus()), ("every: 10s", "every: 300ms")],
    ));
    agent.write("agent.yaml", "id: gw");
    ["ca.crt", "device.crt", "device.key"].iter().for_each(|name| agent.write(name, authority.read(name)));
    let (mut readings, mut results) = (broker.watch("dt/gw/inverter/+"), broker.watch("dt/gw/inverter/+/result"));
    let (host, roots) = (format!("127.0.0.1:{}", broker.second_port), authority.path("ca.crt").display().to_string());
    agent.start_with(&[("AWS_IOT_HOST", &host), ("THING_NAME", "thing"), ("SSL_CERT_FILE", &roots)]);

    let producing = json!({ "unit": 1, "volts": 230.1, "watts": 4100.0, "hertz": 49.99, "kwh": 70.0, "status": 4, "quality": "good" });
    assert_eq!(next(&mut readings), ("dt/gw/inverter/1".into(), producing));
    let (topic, dark) = next(&mut readings);
    assert_eq!(json!([topic, dark["watts"], dark["quality"]]), json!(["dt/gw/inverter/2", null, "offline"]));

    wait_until("it has subscribed", || broker.log().contains("Sending SUBACK to thing"));
    let mut cloud = broker.peer();
    for (command, error) in
        [("{\"percent\":140}", "above `max`"), ("{\"percent\":null}", "null"), ("{}", "percent"), ("60%", "JSON")]
    {
        cloud.publish("cmd/gw/inverter/1/limit", command);
        let (_, result) = next(&mut results);
        assert!(result["ok"] == false && result["error"].as_str().unwrap().contains(error), "{result}");
    }
    assert!(units.seen("write").is_empty());
    cloud.publish("cmd/gw/inverter/1/limit", "{\"percent\":60}");
    assert_eq!(next(&mut results), ("dt/gw/inverter/1/result".into(), json!({ "ok": true, "percent": 60 })));
    assert_eq!(units.seen("write"), ["1 f16 40232 [6000]", "1 f16 40236 [1]"]);
    wait_until("more polls have run", || agent.processor("poll")["records_out"].as_u64() >= Some(10));
    assert!(agent.processor("readings")["records_out"].as_u64() < Some(6));
}

#[test]
fn a_scale_that_repeats_itself_gives_each_weighing_once() {
    let (cable, broker) = (Cable::new(), Mosquitto::start());
    let mut agent = Agent::new(&recipe(
        "serial-scale.yaml",
        &[("/dev/ttyUSB0", &cable.end("near")), ("mqtt://127.0.0.1:1883", &broker.url())],
    ));
    let (mut weighings, mut scale) = (broker.watch("scales/+/weighing"), cable.far_end());
    agent.start();
    wait_until("the empty scale is heard", || {
        scale.write_all(b"ST,+00000.00 kg\r\n").unwrap();
        std::thread::sleep(Duration::from_millis(100));
        agent.processor("lines")["records_out"] != 0
    });
    let parcel = "US,+00007.10 kg\r\nST,+00012.35 kg\r\nST,+00012.36 kg\r\nST,+00012.35 kg\r\nST,-00000.01 kg\r\n";
    scale
        .write_all(format!("{parcel}{parcel}OL,+9999999E+19\r\nST,+000\x002.35 kg\r\nST,+00003.50 kg\r\n").as_bytes())
        .unwrap();
    for weight in [12.35, 12.35, 3.5] {
        assert_eq!(next(&mut weighings).1, json!({ "weight": weight, "unit": "kg" }));
    }
    assert_eq!(agent.stop().dead_letters().len(), 1);
}
