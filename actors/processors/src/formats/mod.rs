//! Formats that several processors read or write.

#[cfg(feature = "processing")]
pub mod cbor;
pub mod charset;
pub mod csv;
#[cfg(feature = "processing")]
pub mod influx;
pub mod key_value;
#[cfg(feature = "processing")]
pub mod msgpack;
pub mod parts;
pub mod pattern;
pub mod scalar;

/// A binary format's map may have keys of any kind, and ours only text.
#[cfg(feature = "processing")]
fn key_text(key: weirgate_core::Value) -> Result<weirgate_core::Text, String> {
    use weirgate_core::Value::{List, Map, Text};
    /// A key inside a key is escaped again at each level, which doubles it.
    const MAX_COMPOUND_BYTES: usize = 1024;
    match key {
        Text(text) => Ok(text),
        List(_) | Map(_) if key.size() > MAX_COMPOUND_BYTES => Err("a key is a list or map of over 1 KiB".into()),
        other => Ok(other.to_string().into()),
    }
}

/// Whether four bytes give the same number back to any reader, ours included.
#[cfg(feature = "processing")]
fn fits_f32(number: f64) -> bool {
    f64::from(number as f32) == number && weirgate_core::Value::from_f32(number as f32).as_float() == Some(number)
}
