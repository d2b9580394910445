use super::{ENDLESS, Fleet, tagged};
use crate::support::browser::Browser;
use crate::support::{Agent, curl, free_port, wait_for};

#[test]
fn the_fleet_console_shows_each_device_and_follows_a_rollout() {
    let fleet = Fleet::new();
    let _well = fleet.started_with("gw-1", "labels: { site: '<img id=injected src=x>' }");
    let _strict = fleet.started_with("gw-2", "allow: {}");
    fleet.started("gw-3").stop();
    let mut console = Agent::new("");
    console.spawn(fleet.command(&["console", "--listen", &format!("127.0.0.1:{}", free_port())]));
    let link = wait_for("it prints its link", || Some(console.lines("stdout").first()?.rsplit(' ').next()?.to_owned()));
    assert_eq!(curl("GET", &format!("{}api/v1/fleet", link.split('#').next().unwrap()), &[], b"").status, 401);
    let browser = Browser::open(1360, 860);
    browser.go(&link);
    browser.sees("td", "site=<img id=injected src=x>");
    browser.sees("tr", "gw-3offline");
    fleet.desk.write("next.yaml", tagged("next"));
    let push = fleet.command(&["push", "next.yaml", "--to", "all", "--trial", ENDLESS]);
    let mut pusher = Agent::new("");
    pusher.spawn(push);
    ["1 on trial", "1 failed", "1 offline"].into_iter().for_each(|state| browser.sees(".badge", state));
    browser.sees(".notice", "allow.files");
    browser.inspect("fleet");
    browser.type_into("input", "trial");
    browser.sees(".foot", "1 of 3 devices");
}
