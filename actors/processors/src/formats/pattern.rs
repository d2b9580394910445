//! Regular expressions in settings.

/// A reason that fits one line, and a suggestion.
pub fn explain(error: regex::Error) -> String {
    let cause = error.to_string().lines().last().unwrap_or_default().replace("error: ", "");
    format!("this is not a regular expression: {cause}\nin single quotes, YAML leaves `\\` as it is")
}
