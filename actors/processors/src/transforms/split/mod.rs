#[cfg(test)]
mod tests;

use std::sync::Arc;

use anyhow::{Error, Result, bail};
use bytes::Bytes;
use schemars::JsonSchema;
use serde::Deserialize;
use weirgate_core::settings::{Description, Emits, Objections};
use weirgate_core::{ByteSize, Content, Piece, Port, Record, Session, Settings, Transform, Value};

use super::field_path::FieldPath;
use crate::formats::charset::Charset;
use crate::formats::csv::{self, with_csv_settings};
use crate::formats::parts::Input;

pub const MAX_PART: ByteSize = ByteSize(1 << 20);

with_csv_settings! {
    /// Makes a record of each line, CSV row or list item. A file of any size is streamed. The parts keep the
    /// record's attributes, and empty ones are skipped.
    #[derive(Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct SplitSettings {
        /// What a part is. By default, an item of a parsed list, or a line of text.
        format: Option<Format>,
        /// Cuts the text wherever this occurs, instead of at line ends.
        separator: Option<String>,
        /// Splits this field. Each record made has one part in its place, and all the other fields.
        field: Option<FieldPath>,
        /// The encoding of content that has no byte-order mark, such as `windows-1252`. By default UTF-8.
        encoding: Option<Charset>,
        /// A longer part fails, and the rest go on.
        #[serde(default = "max_part")]
        max_part: ByteSize,
    }
}

fn max_part() -> ByteSize {
    MAX_PART
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
    /// A line, without its LF or CRLF.
    Lines,
    /// A row below the header, parsed.
    Csv,
    /// An item of a JSON list, parsed.
    Json,
}

impl Settings for SplitSettings {
    fn check(&self, objections: &mut Objections) {
        if self.separator.as_ref().is_some_and(String::is_empty) {
            objections.error("separator", "the separator is empty", "write the text between the parts");
        } else if self.separator.is_some() && self.format.is_some() {
            objections.error("separator", "`separator` and `format` both say where to cut", "remove one of them");
        }
        if self.format != Some(Format::Csv) && self.csv() != csv::Options::default() {
            let help = "add `format: csv`; to cut text at a character, set `separator`";
            objections.error("delimiter", "settings for CSV have no effect here", help);
        }
    }

    fn describe(&self) -> Description {
        let emits = match self.format {
            Some(Format::Csv | Format::Json) => Emits::Parsed,
            _ if self.field.is_some() => Emits::Parsed,
            None if self.separator.is_none() => Emits::AsReceived,
            _ => Emits::Unparsed,
        };
        Description { emits, ..Description::default() }
    }
}

pub struct Split {
    settings: Arc<SplitSettings>,
    csv: Arc<csv::Options>,
    separator: Option<Bytes>,
}

impl Transform for Split {
    type Settings = SplitSettings;

    fn open(settings: Arc<SplitSettings>, _: &Session) -> Result<Self> {
        Ok(Self { csv: Arc::new(settings.csv()), separator: settings.separator.clone().map(Bytes::from), settings })
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(record) = session.get() {
            let pieces = cut(&record, self.settings.field.as_ref(), self.settings.encoding, |text, charset| {
                let input = Input::open(
                    text,
                    &record.attributes,
                    self.settings.max_part,
                    &session.context().importer,
                    charset,
                )?;
                Ok(match self.settings.format {
                    Some(Format::Csv) => Box::new(input.rows(self.csv.clone())),
                    Some(Format::Json) => Box::new(input.items()),
                    Some(Format::Lines) | None => Box::new(input.separated(self.separator.clone())),
                })
            });
            match pieces {
                Ok(pieces) => session.split(record, Port::SUCCESS, pieces),
                Err(error) => session.fail(record, error),
            }
        }
        Ok(())
    }
}

type Pieces = Box<dyn Iterator<Item = Result<Piece>> + Send>;

/// The pieces of a record or of one of its fields: a list's items, or what `cut_text` makes of text.
pub fn cut(
    record: &Record,
    field: Option<&FieldPath>,
    charset: Option<Charset>,
    cut_text: impl Fn(&Content, Option<Charset>) -> Result<Pieces>,
) -> Result<Pieces> {
    let cut_value = |value: &Value| match value {
        Value::List(items) => {
            let items = items.clone();
            Ok(Box::new((0..items.len()).map(move |at| Ok(Piece::new(items[at].clone())))) as Pieces)
        }
        Value::Text(text) => cut_text(&text.as_str().into(), None),
        Value::Bytes(bytes) => cut_text(&bytes.clone().into(), charset),
        other => match field {
            Some(field) => bail!("`{field}` is {}, not a list or text", other.kind()),
            None => bail!("the record is {}; name the list or text in it with `field`", other.kind()),
        },
    };
    let Some(field) = field.cloned() else {
        return if let Content::Value(value) = &record.content {
            cut_value(value)
        } else {
            cut_text(&record.content, charset)
        };
    };
    let (fields, value) = field.find(&record.content).map_err(Error::msg)?;
    let fields = fields.clone();
    Ok(Box::new(cut_value(value)?.map(move |piece| {
        let (piece, mut fields) = (piece?, fields.clone());
        let part = match piece.content {
            Content::Value(value) => value,
            text => Value::text_or_bytes(&text.to_bytes(u64::MAX)?),
        };
        field.insert(&mut fields, part).map_err(Error::msg)?;
        Ok(Piece { content: Value::Map(fields).into(), ..piece })
    })))
}
