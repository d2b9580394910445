//! The files under docs/ that the binary prints. `UPDATE_GENERATED=1` rewrites them.

use crate::support::Agent;

#[test]
fn the_generated_reference_and_schemas_are_current() {
    let files = [
        ("reference.md", &["reference"][..]),
        ("flow.schema.json", &["schema"]),
        ("agent.schema.json", &["schema", "--agent"]),
    ];
    for (name, arguments) in files {
        let (path, printed) = (format!("{}/docs/{name}", env!("CARGO_MANIFEST_DIR")), Agent::new("").cli(arguments));
        assert_eq!(printed.code, Some(0), "{printed:?}");
        if std::env::var_os("UPDATE_GENERATED").is_some() {
            std::fs::write(&path, &printed.stdout).unwrap();
        }
        let is_current = std::fs::read_to_string(path).unwrap() == printed.stdout;
        assert!(is_current, "docs/{name} is out of date: UPDATE_GENERATED=1 cargo test --test blackbox generated");
    }
}
