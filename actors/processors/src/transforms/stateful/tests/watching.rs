use super::*;

#[test]
fn an_alarm_waits_out_its_hold_and_clears_only_below_its_hysteresis() {
    scene::<Alarm>(
        "{ when: t > 80, clear: t < 75, hold: 30s }",
        "{'t':81}; wait 29s; {'t':79}; {'t':82}; wait 10s; {'battery':9}; {'t':83}; wait 1m; {'t':78}; {'t':null}; {'t':85}; {'t':74}",
        "59 {alarm:tested,state:raised,cause:condition,time:08:00:59Z,since:08:00:29Z,reading:{t:83}}
         99 {alarm:tested,state:cleared,cause:condition,time:08:01:39Z,since:08:01:39Z,reading:{t:74}}",
    );
}

#[test]
fn each_topic_has_its_own_alarm_and_a_record_without_the_field_clears_none() {
    scene::<Alarm>(
        "{ when: t > 80, clear_hold: 5s }",
        "a>{'t':81}; b>{'t':20}; a>{'battery':9}; wait 1m; a>{'t':20}; wait 1m",
        "0 {topic:a,alarm:tested,state:raised,cause:condition,time:08:00:00Z,since:08:00:00Z,reading:{t:81}}
         65 {topic:a,alarm:tested,state:cleared,cause:condition,time:08:01:05Z,since:08:01:00Z,reading:{t:20}}",
    );
}

#[test]
fn a_step_of_the_clock_neither_hastens_nor_delays_a_hold() {
    for (step, time) in [("1h", "09"), ("-1h", "07")] {
        scene::<Alarm>(
            "{ when: this > 80, hold: 30s }",
            &format!("81; wait 10s; clock {step}; 82; wait 1m"),
            &format!("30 {{alarm:tested,state:raised,cause:condition,time:{time}:00:30Z,since:08:00:00Z,reading:82}}"),
        );
    }
}

#[test]
fn silence_is_raised_once_even_if_nothing_ever_came_and_downtime_or_a_backlog_is_none() {
    scene::<Alarm>(
        "silence: 1m",
        "wait 5m; a>1; wait 50s; queued a>2; wait 50s; a>3; down 1h; wait 1h",
        "60 {alarm:tested,state:raised,cause:silence,time:08:01:00Z,since:null,reading:null}
         300 {topic:a,alarm:tested,state:cleared,cause:silence,time:08:05:00Z,since:08:05:00Z,reading:1}
         4060 {topic:a,alarm:tested,state:raised,cause:silence,time:09:07:40Z,since:08:06:40Z,reading:3}",
    );
}

#[test]
fn a_deadband_measures_from_the_last_report_so_that_drift_is_seen() {
    scene::<Deadband>(
        "fields: { t: 0.5, p: 10%, on: 0 }",
        "{'t':20.1,'p':100}; {'t':20.4}; {'t':20.6,'p':110}; {'t':20.7}; {'p':111}; {'on':true}; {'on':true}; {'t':null}; {'x':1}; {'t':'2'}",
        "0 {t:20.1,p:100}
         0 {t:20.7}
         0 {p:111}
         0 {on:true}
         0 {t:null}
         0 {x:1}
         0 ! `t` is text, and a band needs a number; `parse` it, or add `| float`",
    );
    scene::<Deadband>(
        "{}",
        "a>1; b>1; a>1.0; a>9007199254740992; a>9007199254740993",
        "0 1\n0 1\n0 9007199254740992\n0 9007199254740993",
    );
}

#[test]
fn a_heartbeat_passes_the_newest_reading_and_invents_none_for_a_silent_sensor() {
    scene::<Deadband>(
        "{ fields: { this: 5 }, heartbeat: 1m }",
        "10; wait 20s; 11; 12; wait 1h; 12; 13",
        "0 10\n60 12\n3620 12",
    );
}

#[test]
fn a_deadband_that_forgets_a_key_passes_its_next_record() {
    let mut stage = Stage::<Deadband>::new("max_keys: 2", false);
    stage.play("a>1; b>2; a>1; c>3; a>1; b>2");
    assert_eq!(stage.emitted, ["0 1", "0 2", "0 3", "0 2"]);
}

#[test]
fn a_sample_keeps_its_pace_for_each_topic() {
    scene::<Sample>("one_in: 3", "a>1; a>2; b>3; a>4; a>5", "0 1\n0 3\n0 5");
    scene::<Sample>(
        "every: 10s",
        "1; wait 9s; 2; wait 4s; 3; wait 7s; 4; wait 1m; 5; wait 9s; 6",
        "0 1\n13 3\n20 4\n80 5",
    );
    scene::<Sample>("{ every: 10s, keep: last }", "1; wait 9s; 2; wait 4s; 3; wait 1m; 4; end", "10 2\n20 3\n73 4");
}
