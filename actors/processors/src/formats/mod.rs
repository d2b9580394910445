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
fn key_text(key: weirgate_core::Value) -> weirgate_core::Text {
    match key {
        weirgate_core::Value::Text(text) => text,
        other => other.to_string().into(),
    }
}

/// Whether four bytes give the same number back to any reader, ours included.
#[cfg(feature = "processing")]
fn fits_f32(number: f64) -> bool {
    f64::from(number as f32) == number && weirgate_core::Value::from_f32(number as f32).as_float() == Some(number)
}
