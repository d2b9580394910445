//! A live tap, as a command that is asked again and again, so that it works through every door.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use weirgate_core::Text;
use weirgate_core::settings::suggest;
use weirgate_engine::Tap;

use super::{Busy, Commands, QueuedRecord, WrongCall};

const MAX_TAPS: usize = 16;
/// How long one call waits for a record.
const WAIT: Duration = Duration::from_secs(1);
/// A tap that nobody has asked about for this long ends.
const LEASE: Duration = Duration::from_secs(10);

pub(super) type Taps = Rc<RefCell<HashMap<u32, (Arc<Tap>, Instant)>>>;

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Tapped {
    /// Give this in the next call, to get what has passed since.
    pub tap: u32,
    pub records: Vec<TappedRecord>,
    /// How many passed and were not kept.
    pub missed: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct TappedRecord {
    pub port: Text,
    pub record: QueuedRecord,
}

impl Commands {
    pub(super) async fn tap(&self, output: &str, id: Option<u32>) -> Result<Tapped> {
        let renew = |id| {
            let mut taps = self.taps.borrow_mut();
            let (tap, asked) = taps.get_mut(&id)?;
            *asked = Instant::now();
            Some((id, tap.clone()))
        };
        let (id, tap) = match id.and_then(renew) {
            Some(known) => known,
            None => self.open_tap(output).await?,
        };
        let caught = tokio::time::timeout(WAIT, tap.take()).await.unwrap_or_default();
        let show = |(port, record)| Ok(TappedRecord { port, record: QueuedRecord::of(record)? });
        Ok(Tapped {
            tap: id,
            missed: caught.missed,
            records: caught.records.into_iter().map(show).collect::<Result<_>>()?,
        })
    }

    async fn open_tap(&self, output: &str) -> Result<(u32, Arc<Tap>)> {
        let (name, port) = output.split_once('.').map_or((output, None), |(name, port)| (name, Some(port)));
        let step = self.step(name)?;
        let ports = || step.description.ports.iter().map(Text::as_str).chain(["failure"]);
        if let Some(port) = port {
            let unknown = format!("`{name}` has no port `{port}`; {}", suggest(port, ports()));
            ensure!(ports().any(|known| known == port), WrongCall(unknown));
        }
        let tap = self.flows()?.engine.tap(step.name.clone(), port.map(Text::from)).await?;
        let (id, taps) = (fastrand::u32(..), self.taps.clone());
        let busy = || Busy(format!("{MAX_TAPS} taps are open already; each ends 10 s after its last use"));
        ensure!(taps.borrow().len() < MAX_TAPS, busy());
        taps.borrow_mut().insert(id, (tap.clone(), Instant::now()));
        actix::spawn(async move {
            let end = || taps.borrow().get(&id).map(|(_, asked)| *asked + LEASE).filter(|end| *end > Instant::now());
            while let Some(end) = end() {
                tokio::time::sleep_until(end.into()).await;
            }
            taps.borrow_mut().remove(&id);
        });
        Ok((id, tap))
    }
}
