//! Keeps what is secret on the device out of messages, and out of a flow's text when it is shown.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use anyhow::{Context, Result};
use weirgate_core::settings::{Node, Shape, SourceFile, password_in_url};

pub const HIDDEN: &str = "<hidden>";
const SECRET_KEYS: [&str; 4] = ["password", "token", "secret", "authorization"];
/// A header with one of these in its name, such as `X-Api-Key`, is a credential too.
const SECRET_HEADERS: [&str; 5] = ["apikey", "accesskey", "subscriptionkey", "functionskey", "cookie"];
/// Short names that services give a credential in a query.
const SECRET_PARAMETERS: [&str; 4] = ["key", "p", "sig", "appid"];
/// A shorter value is no secret, and replacing it would garble every message.
pub const SHORTEST_SECRET: usize = 6;

/// A variable with one of these in its name is hidden on the device too.
const SECRET_NAMES: [&str; 5] = ["PASS", "TOKEN", "SECRET", "KEY", "CREDENTIAL"];

/// For the whole process, since every thread logs.
static NAMED_SECRETS: RwLock<BTreeMap<String, String>> = RwLock::new(BTreeMap::new());

/// For logs and the local status, in which other variables, such as a host's name, are of use.
pub fn without_named_secrets(text: &str) -> String {
    replace_values(text, &NAMED_SECRETS.read().unwrap_or_else(PoisonError::into_inner))
}

/// The longest first, as one value may hold another.
fn replace_values(text: &str, variables: &BTreeMap<String, String>) -> String {
    let mut found: Vec<_> = variables.iter().filter(|(_, value)| text.contains(*value)).collect();
    found.sort_unstable_by_key(|(_, value)| std::cmp::Reverse(value.len()));
    found.into_iter().fold(text.into(), |text, (name, value)| text.replace(value, &format!("${{{name}}}")))
}

/// The environment variables that have been read. Any of them may be a secret.
#[derive(Default)]
pub struct Redactor(RefCell<BTreeMap<String, String>>);

impl Redactor {
    pub fn note(&self, name: &str, value: &str) {
        if value.len() >= SHORTEST_SECRET {
            self.0.borrow_mut().insert(name.into(), value.into());
            if SECRET_NAMES.iter().any(|word| name.to_uppercase().contains(word)) {
                NAMED_SECRETS.write().unwrap_or_else(PoisonError::into_inner).insert(name.into(), value.into());
            }
        }
    }

    /// Writes `${NAME}` for each variable's value.
    pub fn apply(&self, text: &str) -> String {
        replace_values(text, &self.0.borrow())
    }
}

/// For a name that its user has chosen, such as a header's.
pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_lowercase().replace(['-', '_'], "");
    SECRET_KEYS.iter().chain(&SECRET_HEADERS).any(|word| name.contains(word))
}

fn names_a_secret(parent: &str, key: &str) -> bool {
    let is_chosen = [".headers", ".env"].iter().any(|end| parent.ends_with(end));
    SECRET_KEYS.contains(&key) || is_chosen && is_secret_name(key)
}

fn holds_a_secret(url: &str) -> bool {
    let mut query = url.split(['?', '&']).skip(1).filter_map(|pair| pair.split_once('='));
    let is_secret = |name| is_secret_name(name) || SECRET_PARAMETERS.contains(&name);
    password_in_url(url).is_some() || query.any(|(name, value)| is_secret(name) && !is_from_outside(value))
}

fn is_from_outside(text: &str) -> bool {
    (text.contains("${") && !text.contains(":-")) || text.contains("{{")
}

/// The secrets that are written out in a flow, each with the path of its key.
fn written_out(file: &Arc<SourceFile>) -> Vec<(String, Range<usize>)> {
    fn visit(node: &Node, path: &str, found: &mut Vec<(String, Range<usize>)>) {
        for (key, value) in node.entries() {
            let key = key.as_str().unwrap_or_default().to_lowercase();
            let (is_secret, path) = (names_a_secret(path, &key), format!("{path}.{key}"));
            match &value.shape {
                Shape::Scalar { text, .. } if is_secret => {
                    found
                        .extend((!is_from_outside(text) && !value.is_null()).then(|| (path, value.span.bytes.clone())));
                }
                Shape::Scalar { text, .. } if key == "url" && (text == HIDDEN || holds_a_secret(text)) => {
                    found.push((path, value.span.bytes.clone()));
                }
                // These are expressions on a record's fields.
                _ if key == "fields" || key == "attributes" || key == "routes" => {}
                _ => visit(value, &path, found),
            }
        }
    }
    let mut found = Vec::new();
    Node::parse(file).iter().for_each(|flow| visit(flow, "", &mut found));
    // An alias repeats its anchor's place.
    found.sort_by_key(|(_, bytes)| std::cmp::Reverse(bytes.start));
    found.dedup_by_key(|(_, bytes)| bytes.start);
    found
}

/// The path of its key.
pub fn first_written_secret(file: &Arc<SourceFile>) -> Option<String> {
    written_out(file).pop().map(|(path, _)| path[1..].into())
}

pub fn hide_secrets(file: &Arc<SourceFile>) -> String {
    let mut text = file.text.clone();
    written_out(file).into_iter().for_each(|(_, bytes)| text.replace_range(bytes, HIDDEN));
    text
}

/// Undoes [`hide_secrets`] in a text that has been edited since.
pub fn restore_secrets(edited: &str, original: &Arc<SourceFile>) -> Result<Arc<SourceFile>> {
    let (mut text, known) = (edited.to_owned(), written_out(original));
    let all = written_out(&SourceFile::new("", edited));
    for (path, bytes) in all.into_iter().filter(|(_, bytes)| edited[bytes.clone()] == *HIDDEN) {
        let secret = known.iter().find(|(same, _)| *same == path);
        let (_, secret) = secret.with_context(|| format!("`{}` is {HIDDEN}; write its value", &path[1..]))?;
        text.replace_range(bytes, &original.text[secret.clone()]);
    }
    Ok(SourceFile::new(&original.path, text))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_hidden_and_comes_back_after_an_edit() {
        let text = "a: { password: \"h#1\", url: x }\nb:\n  password: plain\nc: { password: \"${P}\" }\n";
        let file = SourceFile::new("flow.yaml", text);
        let shown = hide_secrets(&file);
        assert_eq!(shown, "a: { password: <hidden>, url: x }\nb:\n  password: <hidden>\nc: { password: \"${P}\" }\n");
        let restored = restore_secrets(&shown.replace("url: x", "url: yy"), &file).unwrap();
        assert_eq!(restored.text, text.replace("url: x", "url: yy"));
        assert!(restore_secrets(&shown.replace("b:", "d:"), &file).is_err());
    }

    #[test]
    fn a_url_is_hidden_only_if_its_password_is_written_out() {
        let file = |url: &str| SourceFile::new("", format!("db: {{ url: '{url}' }}"));
        let secret = file("postgres://${USER:-me}:p@ss@${HOST}/plant");
        assert_eq!(hide_secrets(&secret), "db: { url: <hidden> }");
        assert_eq!(restore_secrets(&hide_secrets(&secret), &secret).unwrap().text, secret.text);
        for open in ["mysql://me:${PASSWORD}@db/plant", "mysql://${USER:-me}@db:3306/plant", "http://hq:80/a?to=b@c"] {
            assert_eq!(first_written_secret(&file(open)), None, "{open}");
        }
    }

    #[test]
    fn a_url_is_hidden_if_its_query_holds_a_credential() {
        let shown = |query: &str| hide_secrets(&SourceFile::new("", format!("up: {{ url: 'https://hq/a?{query}' }}")));
        assert!(
            ["api_key=a1", "db=x&u=me&p=a1", "access_token=a1"].iter().all(|it| shown(it) == "up: { url: <hidden> }")
        );
        assert!(["api_key=${KEY}", "page=2&sort=up"].iter().all(|query| shown(query).contains(query)));
    }

    #[test]
    fn a_header_that_holds_a_credential_is_a_secret_and_another_header_is_not() {
        let shown = |header: &str| hide_secrets(&SourceFile::new("", format!("up: {{ headers: {{ {header}: a1 }} }}")));
        for header in ["X-Api-Key", "apikey", "X-Auth-Token", "Cookie", "Ocp-Apim-Subscription-Key"] {
            assert_eq!(shown(header), format!("up: {{ headers: {{ {header}: <hidden> }} }}"));
        }
        assert!(["Accept", "X-Partition-Key"].iter().all(|header| shown(header).contains("a1")));
    }
}
