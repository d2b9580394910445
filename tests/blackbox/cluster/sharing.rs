use super::{Plant, SENSORS, flow};
use crate::support::{Agent, retained, wait_until};

#[test]
fn the_nodes_share_the_messages_and_a_dead_nodes_share_is_not_left_with_the_broker() {
    let own = "orders: { type: mqtt_in, connection: plant, topics: ['orders/{{ agent.id }}'] }";
    let mut plant = Plant::new(&flow(&[SENSORS, own], "sensors, orders"));
    plant.broker.peer().send(retained("in/valve", r#"{"n":1}"#));
    plant.start();
    plant.expect(1..=1);
    plant.publish(2..=91);
    plant.expect(1..=91);
    assert!(plant.nodes.iter().all(|node| (1..90).contains(&node.taken("sensors"))));

    plant.nodes[2].agent.kill();
    plant.broker.peer().publish("orders/c", r#"{"n":1000}"#);
    plant.publish(92..=400);
    plant.expect(1..=400);
    let taken = |plant: &Plant| plant.nodes[0].taken("sensors") + plant.nodes[1].taken("sensors");
    let before = taken(&plant);
    plant.publish(401..=460);
    plant.expect(1..=460);
    assert!(taken(&plant) >= before + 60);
    plant.nodes[0].is_refused(&["cluster", "remove", "b"], "is running");
    plant.nodes[0].succeed(&["cluster", "remove", "c"]);
    wait_until("it is off the list", || plant.nodes[0].sees("c").is_null() && !plant.nodes[0].sees("a").is_null());

    // What was meant for it alone has waited, and it has its share again.
    plant.nodes[2].agent.start();
    plant.expect(1000..=1000);
    plant.wait_until_whole();
    let mut next = 461;
    wait_until("it has a share", || {
        plant.publish(next..=next);
        next += 1;
        plant.nodes[2].taken("sensors") > 5
    });
    plant.expect(1..=next - 1);
}

#[test]
fn a_subscription_on_the_primary_passes_to_the_next_with_what_came_between() {
    let sensors = "sensors: { type: mqtt_in, connection: plant, topics: ['in/#'], run_on: primary }";
    let mut plant = Plant::started(&flow(&[sensors], "sensors"));
    wait_until("the primary subscribes", || plant.broker.log().contains("Sending SUBACK to plant-primary"));
    plant.publish(1..=50);
    plant.expect(1..=50);
    let old = plant.primary_where(|_| true);
    plant.nodes[old].agent.kill();
    plant.publish(51..=100);
    plant.expect(1..=100);
}

#[test]
fn a_gateways_backlog_of_envelopes_gets_through_nodes_that_take_turns() {
    const LINES: u64 = 3000;
    let mut plant = Plant::started(&flow(&[&SENSORS.replace("share:", "envelope: true, share:")], "sensors"));
    let mut gateway = Agent::new(&format!(
        "processors:
  lines: {{ type: file_in, paths: [in.txt], follow: false }}
  up: {{ type: mqtt_out, from: lines, url: '{}', topic: in/gw, envelope: true }}",
        plant.broker.url()
    ));
    let mut noise = crate::support::noise(LINES as usize, 300);
    // This one goes in parts.
    noise[2000] = crate::support::noise(1, 900_000).remove(0);
    gateway.write(
        "in.txt",
        (1..).zip(noise).map(|(n, noise)| format!("{{\"n\":{n},\"x\":\"{noise}\"}}\n")).collect::<String>(),
    );
    gateway.run_job();
    plant.expect(1..=LINES);
    assert!(plant.nodes.iter().filter(|node| node.taken("sensors") > 0).count() > 1);
}
