//! Recipes from configs/, between two real brokers.

use super::*;
use crate::mqtt::wait_until_healthy;
use crate::support::{Mosquitto, retained, text};

fn recipe(flow: &str, site: &Mosquitto, hq: &Mosquitto) -> Agent {
    let agent =
        Agent::new(&flow.replace("mqtt://127.0.0.1:1883", &site.url()).replace("mqtts://${HQ_HOST}", &hq.url()));
    agent.write("agent.yaml", "id: gw");
    agent
}

#[test]
fn the_home_bridge_carries_retained_state_up_and_only_fresh_commands_down() {
    let (site, hq) = (Mosquitto::start(), Mosquitto::start());
    let (mut devices, mut cloud) = (site.peer(), hq.peer());
    let (mut relay, mut lamp, mut upstream) =
        (site.watch("cmnd/#"), site.watch("zigbee2mqtt/+/set"), hq.watch("home/gw/+/+"));
    devices
        .send(retained("tele/plug/LWT", "Online"))
        .send(retained("zigbee2mqtt/door", r#"{"contact":true,"linkquality":9}"#));
    devices.send(retained("zigbee2mqtt/bridge/state", r#"{"state":"online"}"#));
    cloud.send(retained("home/gw/tasmota/plug/set", "OFF"));
    let mut agent = recipe(include_str!("../../../configs/zigbee-tasmota.yaml"), &site, &hq);
    agent.start();
    ["relays", "tasmota", "zigbee_orders", "tasmota_orders"]
        .into_iter()
        .for_each(|name| wait_until_healthy(&agent, name));

    cloud.publish("home/gw/tasmota/plug/set", "ON").publish("home/gw/zigbee/lamp/set", r#"{"brightness":9}"#);
    assert_eq!(
        [relay.lines(1), lamp.lines(1)].concat(),
        ["cmnd/plug/POWER ON", r#"zigbee2mqtt/lamp/set {"brightness":9}"#]
    );
    devices
        .publish("stat/plug/POWER", "ON")
        .publish("tele/plug/SENSOR", r#"{"Time":"2027-01-04T10:00:00","ENERGY":{"Power":42}}"#);
    upstream.distinct(4);
    let mut state = hq.watch("home/gw/+/+").lines(4);
    state.sort();
    let expected = [
        r#"home/gw/door/state {"contact":true}"#,
        "home/gw/plug/online true",
        "home/gw/plug/power ON",
        r#"home/gw/plug/state {"ENERGY":{"Power":42},"temperature":null,"power":42}"#,
    ];
    assert_eq!(state, expected);
    assert!(agent.dead_letters().is_empty());
}

#[test]
fn the_local_alarm_sounds_while_the_clouds_queue_is_full() {
    let (site, mut hq) = (Mosquitto::start(), Mosquitto::start());
    let (mut sensors, mut siren, mut upstream) = (site.peer(), site.watch("alarms/#"), hq.watch("plants/gw/alarms/#"));
    hq.stop();
    let flow = include_str!("../../../configs/local-alarm.yaml")
        .replace("64 MiB", "16 KiB")
        .replace("hold: 2m", "hold: 200ms");
    let mut agent = recipe(&flow, &site, &hq);
    wait_until_healthy(agent.start(), "sensors");
    let dropped =
        || agent.status()["queues"].as_array().unwrap().iter().filter_map(|it| it["dropped"].as_u64()).sum::<u64>();
    wait_until("the cloud's queue overflows", || {
        for _ in 0..50 {
            let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(200).collect();
            sensors.publish("coldstore/fish/temp", format!(r#"{{"temp":4,"noise":"{noise}"}}"#));
        }
        dropped() > 0
    });
    for (temp, state) in [(9, r#""state":"raised""#), (5, r#""state":"cleared""#)] {
        sensors.publish("coldstore/fish/temp", format!(r#"{{"temp":{temp}}}"#));
        assert!(text(&siren.receive().payload).contains(state));
    }
    hq.resume();
    upstream.reconnect();
    assert!(upstream.distinct(2)[0].contains("raised"));
}
