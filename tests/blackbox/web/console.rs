//! The console, in a browser.

use super::{ADMIN, FLOW, READER, Site};
use crate::support::browser::{Browser, ENTER, SELECT_ALL, TAB};
use crate::support::wait_until;

const MARKUP: &str = "<img id=injected src=x onerror='window.injected=1'><script>window.injected=1</script>";
const LARGE_ID: &str = "9007199254740993";

/// The markup is in content, in an attribute, in a dead letter and its reason, and in the flow.
fn flow() -> String {
    let split = "  items: { type: split, from: reading }
  noted: { type: set, from: items, attributes: { note: note }, fields: { temp: 'temp | float or \"<b id=injected>\"' } }
  level: { type: route, from: noted,";
    format!("# {MARKUP}\n{}", FLOW.replace("  level: { type: route, from: reading,", split))
}

fn feed(site: &Site) {
    let reading = |temp: &str| format!(r#"{{"temp":{temp},"id":{LARGE_ID},"note":"{MARKUP}"}}"#);
    site.agent.append("in.txt", format!("[{},{},{}]\n", reading("35"), reading("20"), reading(&format!("{MARKUP:?}"))));
}

fn fed_site() -> Site {
    let site = Site::start(&flow(), "");
    feed(&site);
    wait_until("it is sent", || site.agent.lines("hot.txt").len() == 1);
    site
}

fn open(browser: &Browser, screen: &str) {
    browser.click("nav a", screen);
    browser.sees("h1", screen);
}

#[test]
fn an_admin_walks_every_screen_and_markup_in_a_record_stays_text() {
    let (site, browser) = (fed_site(), Browser::open(1360, 860));
    browser.go(&site.url);
    browser.type_into("input", &format!("wrong{ENTER}"));
    browser.sees("[role=alert]", "not valid");
    browser.inspect("sign-in");
    browser.type_into("input", &format!("{ADMIN}{ENTER}"));

    browser.click(".box", "plain");
    browser.click("button", "Stop");
    browser.sees(".box", "stopped");
    feed(&site);
    browser.sees(".box", "1 queued");
    browser.sees(".notice code", "<b id=injected>");
    browser.sees(".notice", "plainIt is stopped");
    browser.inspect("flow");
    browser.click("button", "Start");
    wait_until("it is sent", || site.agent.lines("mild.txt").len() == 2);

    browser.click(".label", "hot");
    browser.sees(".empty", "Waiting for a record");
    feed(&site);
    browser.sees("td", &format!(r#""id":{LARGE_ID},"note":"{MARKUP}""#));
    browser.inspect("tap");

    open(&browser, "History");
    browser.sees(".legend li", "alarm");
    browser.sees("polyline[points*=',']", "");
    browser.inspect("history");

    open(&browser, "Dead letters");
    browser.sees("td", MARKUP);
    browser.inspect("dead-letters");
    browser.click("td button", "Delete");
    browser.click("dialog button", "Delete");
    browser.sees(".toast", "1 record deleted");
    browser.type_into("label:nth-child(3) select", "plain");
    browser.click("button", "Retry all");
    browser.sees(".empty", "There are no dead letters");
    wait_until("both are sent", || site.agent.lines("mild.txt").len() == 5);

    open(&browser, "Provenance");
    browser.sees("td", "receive");
    browser.inspect("provenance");
    browser.type_into("[name=when]", &format!("temp >{ENTER}"));
    browser.sees("[role=alert]", "does not parse");
    browser.type_into("[name=when]", &format!(" 30 and temp < 40{ENTER}"));
    browser.click("button", "Replay");
    browser.sees("dialog", "Replay 3 records?");
    browser.click("dialog button", "Replay");
    wait_until("they are sent again", || site.agent.lines("hot.txt").len() == 6);

    browser.click("td a", "");
    browser.sees("pre", LARGE_ID);
    browser.sees("dd", MARKUP);
    browser.sees(".others", "2 other records");
    browser.sees(".relative", "replay");
    browser.inspect("record");
    browser.click("button", "Replay");
    browser.click("dialog button", "Replay");
    browser.sees(".relative[aria-current]", "replay");
    wait_until("it is sent again", || site.agent.lines("hot.txt").len() == 7);

    open(&browser, "Editor");
    browser.type_into("textarea", "  calm: { type: filtre, from: noted, when: temp < 30 }");
    browser.sees(".lines .error mark", "filtre");
    browser.sees(".bubble", "did you mean filter?");
    browser.inspect("editor-mistake");
    // The editor indents each new line itself.
    let edited = flow().replace("30", "10").replace("\n  ", "\n");
    browser.type_into("textarea", &format!("{SELECT_ALL}{}", edited.trim_end()));
    browser.sees(".notice", "recent records would end differently");
    browser.sees("ins", "temp > 10");
    browser.inspect("editor");
    browser.click("button", "Apply");
    browser.sees("dialog del", "temp > 30");
    browser.inspect("editor-apply");
    assert_eq!(site.agent.read("flow.yaml"), flow());
    browser.click("dialog button", "Apply");
    browser.sees(".toast", "changes level (routes)");
    assert_eq!(site.agent.read("flow.yaml"), flow().replace("30", "10").trim_end());

    open(&browser, "Audit");
    browser.sees("tr", "token ana from 127.0.0.1flow apply");
    browser.sees("td", "changed: level: routes");
    browser.inspect("audit");
    site.agent.write("ana.token", "");
    browser.sees("[role=alert]", "no longer valid");
}

#[test]
fn a_reader_walks_every_screen_on_a_phone_by_keyboard_alone_and_can_change_nothing() {
    let (mut site, browser) = (fed_site(), Browser::open(390, 844));
    browser.go(&format!("{}/#token={READER}", site.url));
    browser.sees(".box", "alarm");
    assert!(!browser.evaluate("location.href").to_string().contains(READER));
    let follow = |selector: &str, text: &str| {
        let is_there = format!(
            "document.activeElement.matches({selector:?}) && document.activeElement.textContent.includes({text:?})"
        );
        wait_until(&format!("the focus reaches {text}"), || {
            browser.press(TAB);
            browser.evaluate(&is_there) == true
        });
        browser.press(ENTER);
    };
    let inspect = |screen: &str| {
        let changes = "[...document.querySelectorAll('button:enabled')].map((it) => it.textContent)
            .filter((text) => /^(Stop|Retry|Delete|Replay|Apply)/.test(text)).length";
        assert_eq!(browser.evaluate(changes), 0, "on {screen}");
        browser.inspect(&format!("phone-{}", screen.to_lowercase().replace(' ', "-")));
    };
    browser.sees(".notice", "noted");
    assert_eq!(browser.evaluate("document.querySelector('.notice').getBoundingClientRect().bottom < 400"), true);
    inspect("Flow");
    follow(".box", "noted");
    browser.sees("h2", "noted");
    for (screen, selector, text) in [
        ("History", ".legend li", "alarm"),
        ("Tap", ".empty", "Waiting"),
        ("Dead letters", "td", MARKUP),
        ("Editor", ".comment", MARKUP),
        ("Audit", ".empty", "Nobody"),
        ("Provenance", "td", "send"),
    ] {
        follow("nav a", screen);
        browser.sees(selector, text);
        inspect(screen);
    }
    follow("td a", "");
    browser.sees(".relative", "receive");
    inspect("Record");
    site.agent.kill();
    browser.sees(".outage", "does not answer");
}
