//! The console's files, inside the binary.

macro_rules! assets {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("console/", $name)))),*]
    };
}

pub const ASSETS: &[(&str, &str)] = assets![
    "index.html",
    "icon.svg",
    "base.css",
    "parts.css",
    "screens.css",
    "main.js",
    "api.js",
    "dom.js",
    "format.js",
    "diagram.js",
    "plot.js",
    "diff.js",
    "records.js",
    "screens/flow.js",
    "screens/history.js",
    "screens/tap.js",
    "screens/dead-letters.js",
    "screens/provenance.js",
    "screens/record.js",
    "screens/jobs.js",
    "screens/job.js",
    "screens/editor.js",
    "screens/code.js",
    "screens/audit.js",
    "screens/cluster.js",
    "screens/fleet.js",
];
