use std::collections::BTreeMap;

use super::*;
use crate::Clock;
use crate::testing::{context, record, text_of};

const OTHER: Port = Port::own(1);

fn session() -> Session {
    Session::new(context(Clock::system()), &["success".into(), "other".into()], State::default())
}

/// Each lane's records as text, by port, and all the events.
fn drain(session: &Session, mut output: Output) -> (BTreeMap<usize, Vec<String>>, Vec<crate::event::Event>) {
    let (mut ports, mut events) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    loop {
        let chunk = output.next_chunk(session.context());
        events.extend(chunk.events);
        chunk.lanes.iter().for_each(|it| ports.entry(it.port.0).or_default().extend(it.records.iter().map(text_of)));
        if !output.has_more() {
            return (ports, events);
        }
    }
}

#[test]
fn a_record_without_an_outcome_fails_the_commit_and_rollback_gives_it_back() {
    let (mut session, input) = (session(), vec![record("a"), record("b")]);
    session.begin(input.clone());
    let mut first = session.get().unwrap();
    session.write(&mut first, "changed");
    session.emit(first, Port::SUCCESS);
    assert!(session.commit().is_err(), "one was never got");
    let _forgotten = session.get().unwrap();
    assert!(session.commit().is_err(), "one has no outcome");
    assert_eq!(session.rollback(), input);
}

#[test]
fn settling_one_record_twice_does_not_hide_a_forgotten_one() {
    let mut session = session();
    session.begin(vec![record("a"), record("b")]);
    let (first, _forgotten) = (session.get().unwrap(), session.get().unwrap());
    session.emit(first.clone(), Port::SUCCESS);
    session.emit(first, OTHER);
    assert!(session.commit().is_err());
}

#[test]
fn each_verb_leaves_its_provenance() {
    let mut session = session();
    session.begin(vec![record("a"), record("b")]);
    let (mut one, two) = (session.get().unwrap(), session.get().unwrap());
    let (copy, child) = (session.clone_record(&one), session.create_from(&[&one], "child"));
    let (joined, mut made) = (session.create_from(&[&one, &two], "both"), session.create("", Map::default()));
    let ids = [copy.id, child.id, joined.id, made.id, one.id, two.id];
    session.import(&mut made, "a file", &b"imported"[..], 8).unwrap();
    session.append(&mut one, b"+").unwrap();
    assert_eq!(io::read_to_string(session.read(&one).unwrap()).unwrap(), "a+");
    [copy, child, joined, made].into_iter().for_each(|record| session.emit(record, Port::SUCCESS));
    session.emit(one, OTHER);
    session.remove(two, "a rule");
    let output = session.commit().unwrap().output;
    let (ports, events) = drain(&session, output);
    assert_eq!(ports[&1], ["a", "child", "both", "imported"]);
    let kinds = |id| events.iter().filter(|event| event.ids.contains(id)).map(|event| event.kind).collect::<Vec<_>>();
    use EventKind::*;
    let expected = [&[Clone][..], &[Fork], &[Join], &[Create, Fetch], &[Modify, Route], &[Drop]];
    assert_eq!(ids.map(kinds), expected);
    assert_eq!(events.iter().find(|event| event.kind == Join).unwrap().parents.iter().collect::<Vec<_>>(), ids[4..]);
}

#[test]
fn state_past_its_cap_is_refused_and_an_unchanged_value_is_not_written() {
    let mut session = session();
    session.set_state("key", "value");
    assert_eq!(session.commit().unwrap().state.len(), 1);
    session.set_state("key", "value");
    assert!(session.commit().unwrap().state.is_empty());
    session.set_state("big", vec![0; MAX_STATE_BYTES]);
    assert!(session.commit().is_err_and(|error| error.to_string().contains("32 MiB")));
    session.rollback();
    assert_eq!(session.state().iter().count(), 1);
}

/// Random verbs, commits and rollbacks, beside plain maps that say what must come of them.
#[test]
fn a_session_does_all_or_nothing_as_its_model_does() {
    for seed in 0..40 {
        let (mut random, mut session) = (fastrand::Rng::with_seed(seed), session());
        let (mut stored, mut counted) = (BTreeMap::<Text, Bytes>::new(), 0);
        for _ in 0..8 {
            let input: Vec<_> = (0..random.usize(..12)).map(|at| record(format!("r{at}"))).collect();
            let (mut state, mut count, mut ports) = (stored.clone(), 0, BTreeMap::<usize, Vec<String>>::new());
            session.begin(input.clone());
            while let Some(mut record) = session.get() {
                let (arrived, key) = (text_of(&record), Text::from(random.lowercase().min('e').to_string()));
                let mut text = arrived.clone();
                match random.u8(..5) {
                    0 => {
                        session.append(&mut record, b"+").unwrap();
                        text.push('+');
                    }
                    1 => {
                        session.set_state(&key, text.clone());
                        state.insert(key, text.clone().into());
                    }
                    2 => {
                        session.remove_state(&key);
                        state.remove(&key);
                    }
                    _ => {
                        session.count("counted", 1);
                        count += 1;
                    }
                }
                let port = [Port::SUCCESS, OTHER][random.usize(..2)];
                match random.u8(..6) {
                    0 => session.remove(record, "a rule"),
                    1 => {
                        session.fail(record, "a reason");
                        ports.entry(0).or_default().push(arrived);
                    }
                    2 => {
                        let parts: Vec<_> = (0..random.usize(1..3000)).map(|at| format!("{text}/{at}")).collect();
                        ports.entry(port.0).or_default().extend(parts.clone());
                        session.split(record, port, parts.into_iter().map(|part| Ok(Piece::new(part))));
                    }
                    _ => {
                        session.emit(record, port);
                        ports.entry(port.0).or_default().push(text);
                    }
                }
            }
            if random.bool() {
                let effects = session.commit().unwrap();
                for (key, value) in effects.state {
                    _ = match value {
                        Some(value) => stored.insert(key, value),
                        None => stored.remove(&key),
                    };
                }
                counted += count;
                assert_eq!((&stored, drain(&session, effects.output).0), (&state, ports), "seed {seed}");
            } else {
                assert_eq!(session.rollback(), input, "seed {seed}");
                let nothing = session.commit().unwrap();
                assert_eq!(drain(&session, nothing.output), Default::default(), "seed {seed}");
            }
            assert!(session.state().iter().eq(&stored), "seed {seed}");
            assert_eq!(session.context().monitor.snapshot().counters.get("counted").map_or(0, |it| *it), counted);
        }
    }
}
