use super::zookeeper::PASSWORD;
use super::{Plant, ROWS, flow};
use crate::support::{Agent, wait_until};

#[test]
fn only_a_node_with_the_password_and_an_id_of_its_own_joins_and_an_idle_cluster_writes_nothing() {
    let mut plant = Plant::started(&(flow(&[ROWS], "rows") + "# a trade secret\n"));
    let newcomer = |old: &str, new: &str, password: &str| {
        let mut agent = Agent::new(&plant.nodes[0].agent.read("flow.yaml"));
        agent.write("agent.yaml", plant.nodes[0].agent.read("agent.yaml").replace(old, new));
        agent.write("password", password);
        agent.start();
        agent
    };
    let refused = [
        (newcomer("id: a", "id: d", "a-wrong-password"), "refuses the login"),
        (newcomer("password_file: password,", "", ""), "login"),
        (newcomer("id: a", "id: b", PASSWORD), "another node has the id `b`"),
    ];
    for (agent, cause) in refused {
        wait_until(cause, || agent.log().contains(cause));
        assert!(agent.status()["cluster"]["nodes"][0].is_null() && !agent.log().contains("a-wrong-password"));
    }
    plant.insert(1..=10);
    plant.pass_position(10);
    let stored = plant.zookeeper.files();
    assert!(stored.contains("/weirgate/plant/flow") && stored.contains("sasl"));
    assert!(["a trade secret", "sql_in", PASSWORD].iter().all(|secret| !stored.contains(secret)));

    let writes =
        || (plant.zookeeper.figure("Zxid"), plant.nodes.each_ref().map(|node| node.agent.usage("write_bytes")));
    wait_until("several heartbeats pass with no write", || {
        let before = writes();
        std::thread::sleep(std::time::Duration::from_secs(3));
        before == writes()
    });
}
