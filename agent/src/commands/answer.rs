//! How a command ends, and the kinds of refusal that a door tells apart.

use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use weirgate_core::monitor::printable;
use weirgate_core::settings::Findings;

macro_rules! refusals {
    ($($(#[$attribute:meta])* $name:ident),*) => {$(
        $(#[$attribute])*
        #[derive(Debug)]
        pub struct $name(pub String);

        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str(&self.0)
            }
        }

        impl std::error::Error for $name {}
    )*};
}

refusals!(
    /// The caller's mistake, as opposed to a failure of the agent.
    WrongCall,
    /// A wrong call about a record, a queue or the like that is not there.
    NotFound,
    /// Too much is under way. The same call can succeed later.
    Busy
);

pub fn is_wrong_call(error: &anyhow::Error) -> bool {
    error.is::<WrongCall>() || error.is::<NotFound>() || error.is::<Findings>()
}

/// A command's outcome as it travels.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Ok(Box<RawValue>),
    WrongCall(String),
    Failed(String),
}

impl From<Result<Box<RawValue>>> for Answer {
    fn from(outcome: Result<Box<RawValue>>) -> Self {
        match outcome {
            Ok(answer) => Self::Ok(answer),
            Err(error) if is_wrong_call(&error) => Self::WrongCall(format!("{error:#}")),
            Err(error) => Self::Failed(format!("{error:#}")),
        }
    }
}

impl Answer {
    /// An error is fit for a terminal, whatever the agent put in it.
    pub fn read(json: &[u8]) -> Result<Box<RawValue>> {
        match serde_json::from_slice(json)? {
            Self::Ok(answer) => Ok(answer),
            Self::WrongCall(message) => Err(WrongCall(printable(&message)).into()),
            Self::Failed(message) => Err(anyhow!(printable(&message))),
        }
    }
}
