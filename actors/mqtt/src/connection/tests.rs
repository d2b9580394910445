use weirgate_core::testing;

use super::*;
use crate::mqtt_out::MqttOutSettings;

#[test]
fn addresses_get_their_default_port() {
    for (written, meant) in [
        ("mqtt://hq", "mqtt://hq:1883"),
        ("MQTTS://Hq.example/", "mqtts://hq.example:8883"),
        ("ssl://10.0.0.1:443", "mqtts://10.0.0.1:443"),
        ("tcp://[::1]", "mqtt://[::1]:1883"),
        ("mqtt://[::1]:99", "mqtt://[::1]:99"),
    ] {
        assert_eq!(written.parse::<Address>().unwrap().to_string(), meant);
    }
}

#[test]
fn each_mistake_in_a_connection_is_named() {
    for (keys, words) in [
        ("url: 'hq:1883'", "no broker address"),
        ("url: 'wss://hq'", "WebSocket"),
        ("url: 'mqtt://u:p@hq'", "cannot hold a login"),
        ("url: 'mqtt://hq:0'", "no port"),
        ("url: 'mqtt://::1'", "no valid host"),
        ("url: 'mqtt://hq/topic'", "ends after its port"),
        ("url: []", "no address"),
        ("url: 'mqtt://hq', tls: {ca: ca.crt}", "not encrypted"),
        ("url: 'mqtts://hq', tls: {cert: a.crt}", "both `cert` and `key`"),
        ("url: 'mqtt://hq', password: a, password_file: b", "two passwords"),
        ("url: 'mqtt://hq', password: a, version: 3.1.1", "without a user name"),
        ("url: 'mqtt://hq', version: 4", "write 5 or 3.1.1"),
        ("url: 'mqtt://hq', keep_alive: 0s", "1s to 18h"),
        ("url: 'mqtt://hq', client_id: ''", "client id is empty"),
        ("url: 'mqtt://hq', will: {topic: 'a/#'}", "wildcard `#`"),
        ("url: 'mqtt://hq', will: {topic: '{{ device }}'}", "there is no record here"),
        ("url: 'mqtt://hq', will: {topic: a, qos: 2}", "QoS `2` is not supported"),
    ] {
        let (settings, findings) = testing::check::<MqttOutSettings>(&format!("{{topic: t, connection: {{{keys}}}}}"));
        assert!(settings.is_none() && findings.to_string().contains(words), "{keys}: {findings}");
    }
}
