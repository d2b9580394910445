//! Certificates as people really make them.

use super::*;
use crate::support::{Authority, LOOPBACK, Mosquitto};

const CLIENT: &str = "extendedKeyUsage=clientAuth";
const WITH_CERTIFICATE: &str = "ca: ca.crt, cert: device.crt, key: device.key";

/// An agent that sends `hello` over TLS, and has the authority's certificate as `ca.crt`.
fn agent_for(broker: &Mosquitto, authority: &Authority, tls: &str) -> Agent {
    let keys = format!("url: '{}', topic: up, max_backoff: 100ms, tls: {{{tls}}}", broker.second_url("mqtts"));
    let agent = sender(&texts(["hello"]), &keys);
    agent.write("ca.crt", authority.read("ca.crt"));
    agent
}

fn install(agent: &Agent, authority: &Authority, name: &str) {
    agent.write("device.crt", authority.read(&format!("{name}.crt")));
    agent.write("device.key", authority.read(&format!("{name}.key")));
}

fn mutual_tls(authority: &Authority) -> String {
    Mosquitto::tls_options(authority.issue("broker", LOOPBACK), "broker") + "require_certificate true\n"
}

#[test]
fn a_bad_broker_certificate_is_explained_and_never_trusted() {
    let (authority, stranger) = (Authority::new(), Authority::new());
    authority.issue_version_1("old").issue("bare", "basicConstraints=CA:FALSE");
    authority.issue("named", "subjectAltName=DNS:broker.example");
    stranger.issue("foreign", LOOPBACK);
    for (issuer, name, words) in [
        (&authority, "old", "X.509 version 1; reissue it"),
        (&authority, "bare", "has no subjectAltName"),
        (&authority, "named", "set `tls.server_name`"),
        (&stranger, "foreign", "set `tls.ca`"),
    ] {
        let broker = Mosquitto::with(&Mosquitto::tls_options(issuer, name));
        let mut agent = agent_for(&broker, &authority, "ca: ca.crt");
        wait_for_problem(agent.start(), "uplink", words);
        assert!(!broker.log().contains("Received PUBLISH"));
    }
}

#[test]
fn the_server_name_can_be_overridden_and_system_roots_are_the_default() {
    let authority = Authority::new();
    authority.issue("named", "subjectAltName=DNS:broker.example");
    let broker = Mosquitto::with(&Mosquitto::tls_options(&authority, "named"));
    let (mut reader, mut agent) = (broker.watch("up"), agent_for(&broker, &authority, "server_name: broker.example"));
    agent.start_with(&[("SSL_CERT_FILE", authority.path("ca.crt").to_str().unwrap())]);
    assert_eq!(reader.lines(1), ["up hello"]);
}

#[test]
fn keys_load_as_pkcs1_pkcs8_and_sec1_however_the_file_was_saved() {
    let authority = Authority::new();
    authority
        .openssl("genrsa -traditional -out pkcs1.key 2048")
        .openssl("ecparam -genkey -name prime256v1 -out sec1.key");
    let broker = Mosquitto::with(&mutual_tls(&authority));
    let mut reader = broker.watch("up");
    for (name, label) in [("pkcs1", "BEGIN RSA PRIVATE"), ("pkcs8", "BEGIN PRIVATE"), ("sec1", "BEGIN EC PRIVATE")] {
        let mut agent = agent_for(&broker, &authority, WITH_CERTIFICATE);
        install(&agent, authority.issue(name, CLIENT), name);
        assert!(agent.read("device.key").contains(label));
        agent.write("device.key", format!("\u{feff}{}", agent.read("device.key").replace('\n', "\r\n")));
        agent.start();
        assert_eq!(reader.lines(1), ["up hello"]);
        agent.stop();
    }
}

#[test]
fn a_bad_client_file_is_named_with_what_to_do() {
    let authority = Authority::new();
    let broker = Mosquitto::with(&mutual_tls(&authority));
    authority.issue("good", CLIENT).issue("other", CLIENT).issue_version_1("old");
    authority.openssl("pkey -in good.key -aes256 -passout pass:word -out locked.key");
    authority.openssl("pkey -in good.key -traditional -aes256 -passout pass:word -out legacy.key");
    for (cert, key, words) in [
        ("good.crt", "locked.key", "device.key is encrypted"),
        ("good.crt", "legacy.key", "device.key is encrypted"),
        ("good.crt", "other.key", "device.key does not belong to the certificate"),
        ("good.key", "good.key", "device.crt holds no whole PEM certificate"),
        ("old.crt", "old.key", "device.crt is an X.509 version 1 certificate; reissue it"),
    ] {
        let mut agent = agent_for(&broker, &authority, WITH_CERTIFICATE);
        agent.write("device.crt", authority.read(cert));
        agent.write("device.key", authority.read(key));
        wait_for_problem(agent.start(), "uplink", words);
    }
    wait_for_problem(agent_for(&broker, &authority, "ca: ca.crt").start(), "uplink", "client certificate");
}

#[test]
fn renewed_certificates_are_used_without_a_restart_and_half_written_ones_are_not() {
    let (authority, renewed) = (Authority::new(), Authority::new());
    let options = mutual_tls(&authority);
    let mut broker = Mosquitto::with(&options);
    let (mut reader, mut agent) = (broker.watch("up"), agent_for(&broker, &authority, WITH_CERTIFICATE));
    install(&agent, authority.issue("device", CLIENT), "device");
    agent.start();
    assert_eq!(reader.lines(1), ["up hello"]);
    agent.wait_until_queued("uplink", 0);

    agent.write("device.crt", renewed.issue("device", CLIENT).read("device.crt"));
    broker.stop().resume();
    reader.reconnect();
    agent.append("input", "old pair\n");
    assert_eq!(reader.lines(1), ["up old pair"]);
    assert!(agent.log().contains("the files as last read are used instead"));
    agent.wait_until_queued("uplink", 0);

    let trusting_the_new =
        options.replace(authority.path("ca.crt").to_str().unwrap(), renewed.path("ca.crt").to_str().unwrap());
    broker.stop().configure(&trusting_the_new).resume();
    reader.reconnect();
    agent.append("input", "new pair\n");
    wait_for_problem(&agent, "uplink", "client certificate");
    install(&agent, &renewed, "device");
    assert_eq!(reader.lines(1), ["up new pair"]);
}
