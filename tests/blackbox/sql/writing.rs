use super::{Brand, Database, copying, crash, loader, loading, wait_for_problem};
use crate::support::{Agent, Mosquitto, Proxy, recipe, wait_until};

fn reasons(agent: &Agent) -> Vec<String> {
    agent.dead_letters().iter().map(|letter| letter["attributes"]["error"].as_str().unwrap().into()).collect()
}

#[test]
fn dirty_rows_become_dead_letters_with_their_reason_and_can_be_retried() {
    for database in Database::of_each_brand() {
        database.run("CREATE TABLE t (id INT PRIMARY KEY, level INT NOT NULL DEFAULT 7 CHECK (level < 100))");
        let lines = [
            r#"{"id":1,"level":1}"#,
            r#"{"id":1,"level":2}"#,
            r#"{"ID":2}"#,
            r#"{"id":3,"level":null}"#,
            r#"{"id":4,"level":100}"#,
            r#"{"id":5,"level":"high"}"#,
            r#"{"id":6,"colour":"red"}"#,
            "not json",
            r#"{"level":8.0,"id":8}"#,
        ];
        let mut agent = loader(&database.url(), "table: t", &lines);
        let told = reasons(agent.run_job());
        assert_eq!(database.run("SELECT * FROM t ORDER BY id"), ["1|1", "2|7", "8|8"]);
        assert_eq!(told.len(), 6, "{told:?}");
        assert!(
            told[1].contains("level") && told[4].contains("no column `colour`") && told[5].contains("not JSON"),
            "{told:?}"
        );

        database.run("ALTER TABLE t ADD colour TEXT; DELETE FROM t WHERE id = 1");
        agent.json(&["queue", "retry"]);
        assert_eq!(reasons(agent.run_job()).len(), 4);
        assert_eq!(database.run("SELECT * FROM t WHERE id IN (1, 6) ORDER BY id"), ["1|2|NULL", "6|7|red"]);
    }
}

#[test]
fn what_a_server_cannot_hold_is_refused_and_never_cut_to_fit() {
    let [postgres, mariadb] = Database::servers();
    for (database, own) in [(postgres, r#"{"code":"a\u0000"}"#), (mariadb, r#"{"level":NaN}"#)] {
        database.run("CREATE TABLE t (id SMALLINT, code VARCHAR(3), day DATE, level FLOAT)");
        let lines = [
            r#"{"id":40000}"#,
            r#"{"id":1.5}"#,
            r#"{"id":"1.5"}"#,
            r#"{"code":"long"}"#,
            r#"{"day":"2027-02-30"}"#,
            own,
            r#"{"id":1}"#,
        ];
        assert_eq!(reasons(loader(&database.url(), "table: t", &lines).run_job()).len(), 6);
        assert_eq!(database.run("SELECT id FROM t"), ["1"]);
    }
}

#[test]
fn a_number_names_the_choice_of_an_enum_and_not_its_place() {
    let mariadb = Database::new(Brand::Mariadb);
    mariadb.run("CREATE TABLE t (state ENUM('0', '1', '2'), built YEAR)");
    loader(&mariadb.url(), "table: t", &[r#"{"state":1,"built":0}"#]).run_job();
    assert_eq!(mariadb.run("SELECT * FROM t"), ["1|0000"]);
}

#[test]
fn an_upsert_keeps_the_last_row_of_each_key_and_the_columns_that_it_does_not_name() {
    for database in Database::of_each_brand() {
        database
            .run("CREATE TABLE t (id INT NOT NULL UNIQUE, level INT, note TEXT); INSERT INTO t VALUES (1, 0, 'kept')");
        let lines = [
            r#"{"id":1,"level":1,"x":0}"#,
            r#"{"id":2,"level":2,"x":0}"#,
            r#"{"id":1,"level":3,"x":0}"#,
            r#"{"id":2}"#,
            r#"{"level":4}"#,
        ];
        let mut agent = loader(&database.url(), "table: t, mode: upsert, columns: [id, level]", &lines);
        assert_eq!(reasons(agent.run_job()), ["the record has no `id`, which is part of the key"]);
        assert_eq!(database.run("SELECT * FROM t ORDER BY id"), ["1|3|kept", "2|2|NULL"]);
    }
}

#[test]
fn a_crash_after_the_commit_repeats_neither_rows_nor_dead_letters_and_a_new_data_folder_skips_nothing() {
    for database in Database::of_each_brand() {
        database.run("CREATE TABLE t (id INT NOT NULL)");
        let mut agent = loader(&database.url(), "table: t", &[r#"{"id":1}"#, r#"{"id":null}"#, r#"{"id":1}"#]);
        crash(&mut agent, "sink.before_release:1");
        assert_eq!(reasons(agent.run_job()).len(), 1);
        assert_eq!(database.one("SELECT count(*), (SELECT count(*) FROM weirgate_marks) FROM t"), "2|0");

        std::fs::remove_dir_all(agent.path("data")).unwrap();
        crash(&mut agent, "sink.before_release:1");
        let left: usize = database.one("SELECT count(*) FROM t").parse().unwrap();
        std::fs::remove_dir_all(agent.path("data")).unwrap();
        agent.run_job();
        assert_eq!(database.one("SELECT count(*) FROM t"), (left + 2).to_string());
    }
}

#[test]
fn before_and_after_run_once_a_run_through_kills_and_again_in_the_next() {
    for database in Database::of_each_brand() {
        let numbers = database.numbers(3000);
        database.run(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t SELECT n FROM {numbers}; CREATE TABLE diary (total INT)"
        ));
        let emptying = if database.brand == Brand::Sqlite { "DELETE FROM u" } else { "TRUNCATE u" };
        let statements = format!(
            "table: u, before: ['CREATE TABLE IF NOT EXISTS u (id INT)', {emptying}, 'INSERT INTO diary VALUES (0)'], \
             after: 'INSERT INTO diary SELECT count(*) FROM u'"
        );
        let mut agent = Agent::new(&copying(&database, "table: t", &database, &statements));
        crash(&mut agent, "sink.before_release:1");
        crash(&mut agent, "sink.after_finish:1");
        agent.run_job();
        assert_eq!(database.run("SELECT total FROM diary"), ["0", "3000"]);
        database.run("DELETE FROM t");
        agent.run_job();
        assert_eq!(database.run("SELECT total FROM diary"), ["0", "3000", "0", "0"]);
    }
}

#[test]
fn an_outage_a_missing_table_and_a_denied_right_fail_no_row() {
    for database in Database::servers() {
        let (proxy, user) = (Proxy::to(database.server().port), format!("{}_user", database.name));
        database.add_user(&user, "secret");
        let mut agent = loader(&database.url_for(&format!("{user}:secret"), proxy.port), "table: t", &[r#"{"id":1}"#]);
        let mut expect = |cause: &str, remedy: &str| {
            wait_for_problem(agent.start(), "store", cause);
            assert_eq!((agent.queued("store"), agent.queued("dead_letters")), (1, 0));
            agent.kill();
            proxy.restore();
            database.run(remedy);
        };
        proxy.go_down();
        expect("cannot open", "SELECT 1");
        let bytes = if database.brand == Brand::Postgres { "BYTEA" } else { "MEDIUMBLOB" };
        let marks = format!(
            "CREATE TABLE weirgate_marks (writer CHAR(16), mark BIGINT, written {bytes}, finished BIGINT, PRIMARY KEY (writer, mark));
             GRANT SELECT, INSERT, UPDATE, DELETE ON weirgate_marks TO {user}"
        );
        expect("exactly_once: false", &marks);
        expect("no table `t`", &format!("CREATE TABLE t (id INT); GRANT SELECT ON t TO {user}"));
        expect("denied", &format!("GRANT INSERT ON t TO {user}"));
        assert!(agent.run_job().dead_letters().is_empty());
        assert_eq!(database.run("SELECT id FROM t"), ["1"]);
    }
}

#[test]
fn a_connection_that_is_cut_at_its_commit_costs_no_row_and_repeats_none() {
    for database in Database::servers() {
        database.run("CREATE TABLE t (id INT)");
        let proxy = Proxy::to(database.server().port);
        let mut agent =
            Agent::new(&loading(&database.url_for("admin", proxy.port), "table: t").replace("false", "true"));
        agent.write("in.jsonl", "{\"id\":1}\n");
        agent.start();
        database.wait_for("SELECT count(*) FROM t", "1");
        proxy.mute_at("COMMIT");
        agent.append("in.jsonl", "{\"id\":2}\n");
        wait_until("the commit is swallowed", || proxy.is_mute());
        agent.append("in.jsonl", "{\"id\":3}\n");
        proxy.restore();
        database.wait_for("SELECT max(id) FROM t", "3");
        assert_eq!(database.run("SELECT id FROM t"), ["1", "2", "3"]);
    }
}

#[test]
fn readings_reach_postgres_through_two_agents_as_one_row_each_through_kills_of_both() {
    const ROUNDS: usize = 6;
    const READINGS: usize = 200;
    let (field, hub, postgres) = (Mosquitto::start(), Mosquitto::start(), Database::new(Brand::Postgres));
    let (local, central, database) = (field.url(), hub.url(), postgres.url());
    let outward =
        [("mqtts://${HQ_HOST}", central.as_str()), ("mqtt://127.0.0.1:1883", &local), ("linger: 10s", "linger: 10ms")];
    let inward = [
        ("mqtt://127.0.0.1:1883", central.as_str()),
        ("postgres://weirgate@127.0.0.1/plant", &database),
        ("password_file: plant.password", ""),
    ];
    let mut agents = [recipe("envelopes-gateway.yaml", &outward), recipe("envelopes-to-postgres.yaml", &inward)]
        .map(|it| Agent::new(&it));
    for (agent, (broker, filter)) in agents.iter_mut().zip([(&field, "sensors/#"), (&hub, "up/+")]) {
        agent.start();
        wait_until("it has subscribed", || broker.log().contains(filter));
    }
    let mut sensor = field.peer();
    for round in 0..ROUNDS {
        for number in round * READINGS..(round + 1) * READINGS {
            let reading = format!(r#"{{"at":"2027-01-08T14:00:00.{number:06}+02:00","value":{number}.25}}"#);
            // Sensors repeat themselves too.
            (0..=usize::from(number % 50 == 0))
                .for_each(|_| _ = sensor.publish(&format!("sensors/{}", number % 3), &reading));
            if number % READINGS == READINGS / 2 {
                agents[round % 2].kill().start();
            }
        }
        postgres.wait_for("SELECT count(*) FROM pg_tables WHERE tablename = 'readings'", "1");
        postgres.wait_for("SELECT count(*) FROM readings", &((round + 1) * READINGS).to_string());
    }
    let are_right = "at = '2027-01-08 12:00Z'::timestamptz + (value - 0.25) * interval '1 microsecond' \
                     AND sensor = 'sensors/' || value::int % 3";
    let counted =
        postgres.one(&format!("SELECT count(*), count(DISTINCT value) FILTER (WHERE {are_right}) FROM readings"));
    assert_eq!(counted, format!("{0}|{0}", ROUNDS * READINGS));
    assert!(agents.iter().all(|agent| agent.queued("dead_letters") == 0));
}
