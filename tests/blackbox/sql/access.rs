//! Passwords, TLS, and what SQL text may reach.

use super::{Brand, Database, ids, loader, wait_for_problem};
use crate::support::{Agent, Authority};

impl Database {
    /// One who may log in, and nothing else.
    pub(super) fn add_user(&self, user: &str, password: &str) {
        self.run(&match self.brand {
            Brand::Postgres => {
                format!("CREATE USER {user} PASSWORD '{password}'; REVOKE CREATE ON SCHEMA public FROM public")
            }
            _ => format!("CREATE USER {user} IDENTIFIED BY '{password}'; GRANT SHOW VIEW ON {}.* TO {user}", self.name),
        });
    }
}

#[test]
fn a_password_in_the_url_or_in_a_file_logs_in_and_is_never_shown() {
    for database in Database::servers() {
        let (user, port) = (format!("{}_user", database.name), database.server().port);
        database.add_user(&user, "hunter@2/");
        database.run(&format!(
            "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1); GRANT SELECT ON t TO {user}"
        ));
        let flow = |login: &str, more: &str| {
            database
                .reading(&format!("table: t, cursor: id, {more}"))
                .replace(&database.url(), &database.url_for(login, port))
        };
        let mut agent = Agent::new(&flow(&format!("{user}:hunter3"), "every: 1s"));
        wait_for_problem(agent.start(), "rows", &user);
        let mut shown = [agent.status(), agent.json(&["flow", "show"])].map(|it| it.to_string()).concat();
        agent.stop().write("flow.yaml", flow(&format!("{user}:hunter@2/"), "colour: red"));
        let refusal = agent.cli(&["check", "flow.yaml"]);
        assert!(refusal.stderr.contains("colour: red"), "{refusal:?}");

        agent.write("flow.yaml", flow(&format!("{user}:hunter@2/"), ""));
        assert_eq!(ids(agent.run_job()), [1]);
        shown += &(refusal.stderr + &agent.log() + &agent.json(&["provenance", "search"]).to_string());
        assert!(!shown.contains("hunter") && shown.contains(&database.name), "{shown}");

        let mut agent = Agent::new(&flow(&user, "password_file: secret"));
        agent.write("secret", "\u{feff}hunter@2/\r\n");
        assert_eq!(ids(agent.run_job()), [1]);
    }
}

#[test]
fn tls_verifies_the_servers_authority_and_name() {
    let stranger = Authority::new().read("ca.crt");
    for database in Database::servers() {
        let asking = match database.brand {
            Brand::Postgres => "SELECT count(*) AS id FROM pg_stat_ssl WHERE ssl AND pid = pg_backend_pid()",
            _ => {
                "SELECT count(*) AS id FROM information_schema.session_status WHERE variable_name = ''SSL_CIPHER'' AND variable_value > ''''"
            }
        };
        let agent = |tls: &str| {
            let agent = database.reader(&format!("query: '{asking}', tls: {{ {tls} }}"));
            agent.write("own.crt", database.server().authority.read("ca.crt"));
            agent.write("other.crt", &stranger);
            agent
        };
        assert_eq!(ids(agent("ca: own.crt").run_job()), [1]);
        wait_for_problem(agent("ca: other.crt").start(), "rows", "not from a trusted authority");
        wait_for_problem(agent("ca: own.crt, server_name: db.example").start(), "rows", "set `tls.server_name`");
    }
}

#[test]
fn a_server_is_reached_through_its_unix_socket() {
    for database in Database::servers() {
        let name = if database.brand == Brand::Postgres { "" } else { "socket" };
        let url = format!("{}?socket={}", database.url(), database.server().folder.path().join(name).display());
        let flow =
            database.reading("query: SELECT 1 AS id").replace(&database.url(), &url.replace("127.0.0.1", "localhost"));
        assert_eq!(ids(Agent::new(&flow).run_job()), [1]);
    }
}

#[test]
fn sql_text_reaches_no_other_file_through_sqlite() {
    let sqlite = Database::new(Brand::Sqlite);
    sqlite.run("CREATE TABLE t (id)");
    for statement in [
        "ATTACH 'other.db' AS o",
        "ATTACH 'other' || '.db' AS o",
        "COMMIT; VACUUM INTO 'other.db'",
        "PRAGMA temp_store_directory = '.'",
    ] {
        let mut agent = loader(&sqlite.url(), &format!("table: t, before: \"{statement}\""), &[r#"{"id":1}"#]);
        wait_for_problem(agent.start(), "store", "may reach only the database in `url`");
        assert!(!agent.path("other.db").exists());
    }
    wait_for_problem(sqlite.reader("query: 'INSERT INTO t VALUES (1) RETURNING id'").start(), "rows", "readonly");
}

#[test]
fn a_mysql_server_that_asks_for_a_local_file_gets_none() {
    let mariadb = Database::new(Brand::Mariadb);
    mariadb.run("CREATE TABLE t (line TEXT)");
    let mut agent =
        loader(&mariadb.url(), "table: t, before: \"LOAD DATA LOCAL INFILE 'in.jsonl' INTO TABLE t\"", &["{}"]);
    wait_for_problem(agent.start(), "store", "LOCAL INFILE");
    assert_eq!(mariadb.one("SELECT count(*) FROM t"), "0");
}
