//! Where a request goes and the headers that it bears, worked out for a record whose text must stay text.

use std::str::FromStr;

use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::uri::PathAndQuery;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::expr::Insertion;
use weirgate_core::settings::{IndexMap, Objections};
use weirgate_core::{Record, Template, Text};

use crate::connection::Url;

const IN_A_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ACROSS_SEGMENTS: &AsciiSet = &IN_A_SEGMENT.remove(b'/');

pub type Headers = IndexMap<Header, Template>;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Method {
    #[serde(alias = "get")]
    Get,
    #[serde(alias = "post")]
    Post,
    #[serde(alias = "put")]
    Put,
    #[serde(alias = "patch")]
    Patch,
    #[serde(alias = "delete")]
    Delete,
}

impl From<Method> for hyper::Method {
    fn from(method: Method) -> Self {
        match method {
            Method::Get => Self::GET,
            Method::Post => Self::POST,
            Method::Put => Self::PUT,
            Method::Patch => Self::PATCH,
            Method::Delete => Self::DELETE,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Header(pub HeaderName);

weirgate_core::text_schema!(Header, "header", "string");

impl FromStr for Header {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| format!("`{text}` cannot name a header\nwrite one like X-Device-Id"))
    }
}

impl Header {
    pub fn attribute(&self) -> Text {
        self.0.as_str().replace('-', "_").into()
    }
}

#[derive(Clone, PartialEq)]
pub struct Target {
    pub path: PathAndQuery,
    pub headers: HeaderMap,
}

impl Target {
    pub fn check(headers: &Headers, objections: &mut Objections) {
        let framing = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::CONNECTION];
        for Header(name) in headers.keys().filter(|name| framing.contains(&name.0)) {
            objections.error("headers", format!("the agent sets `{name}` itself"), "remove it");
        }
    }

    /// The error is a reason fit for a dead letter.
    pub fn of(url: &Url, path: Option<&Template>, headers: &Headers, record: &Record) -> Result<Self, String> {
        let mut text = String::new();
        path.map_or(Ok(()), |path| path.render_escaped(record, &mut text, escape))?;
        let (more, query) = text.split_once('?').map_or((&*text, None), |(more, query)| (more, Some(query)));
        if more.split('/').any(|segment| segment == "." || segment == "..") {
            return Err(format!("the path `{more}` would lead out of its folder"));
        }
        let mut whole = match more {
            "" if !url.path.is_empty() => url.path.clone(),
            _ => format!("{}/{}", url.path.trim_end_matches('/'), more.trim_start_matches('/')),
        };
        for (query, sign) in [url.query.as_deref(), query].into_iter().flatten().zip(["?", "&"]) {
            whole.extend([sign, query]);
        }
        let path = whole.try_into().map_err(|_| "`path` is too long, or holds a character that an address cannot")?;
        let mut rendered = HeaderMap::new();
        for (Header(name), template) in headers {
            text.clear();
            template.render(record, &mut text)?;
            let value = HeaderValue::from_bytes(text.as_bytes());
            rendered.insert(name, value.map_err(|_| format!("the header `{name}` would hold a control character"))?);
        }
        Ok(Self { path, headers: rendered })
    }
}

fn escape(Insertion { text, from_content }: Insertion, out: &mut String) {
    out.extend(utf8_percent_encode(text, if from_content { IN_A_SEGMENT } else { ACROSS_SEGMENTS }));
}

#[cfg(test)]
mod tests {
    use weirgate_core::testing::parsed;

    use super::*;

    fn path(url: &str, path: &str, id: &str) -> Result<String, String> {
        let record = parsed(&format!(r#"{{"id":"{id}"}}"#));
        let target = Target::of(&url.parse().unwrap(), Some(&path.parse().unwrap()), &Headers::new(), &record)?;
        Ok(target.path.to_string())
    }

    #[test]
    fn a_path_is_added_to_that_of_the_address() {
        assert_eq!(path("http://hq", "", "").unwrap(), "/");
        assert_eq!(path("http://hq/api/", "", "").unwrap(), "/api/");
        assert_eq!(path("http://hq/api/?key=1", "/a/{{ id }}?b=2", "7").unwrap(), "/api/a/7?key=1&b=2");
        assert_eq!(path("http://hq/write", "?db={{ id }}", "7").unwrap(), "/write?db=7");
    }

    #[test]
    fn a_field_cannot_change_the_structure_of_a_path_or_of_the_headers() {
        assert_eq!(path("http://hq", "{{ id }}", "a/b?c=d&é #").unwrap(), "/a%2Fb%3Fc%3Dd%26%C3%A9%20%23");
        assert_eq!(path("http://hq", "{{ id | safe }}", "a/b c").unwrap(), "/a/b%20c");
        assert!(path("http://hq/api", "{{ id }}/x", "..").unwrap_err().contains("lead out"));
        let headers = Headers::from([("X-Id".parse().unwrap(), "{{ id }}".parse().unwrap())]);
        let target = Target::of(&"http://hq".parse().unwrap(), None, &headers, &parsed(r#"{"id":"a\r\nX-B: 1"}"#));
        assert!(target.err().unwrap().contains("control character"));
    }
}
