//! Many records are with the program at once. When it breaks down, the oldest that has no answer is tried alone on a
//! fresh one, and fails only if that breaks down too.

mod child;
mod protocol;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};
use weirgate_core::settings::{Description, Objections, Program};
use weirgate_core::{Period, Record, RecordId, Session, Settings, Transform};

use self::child::Child;
use self::protocol::{Reply, read_reply, write_request};
use super::{Answer, MAX_BYTES, check_ports, conclude, description, ports};

/// A crash or a stop repeats at most this many records.
const WINDOW: usize = 512;
const WINDOW_BYTES: usize = 1 << 20;
/// Answers that have come are not kept waiting for the rest for longer.
const GATHERING: Duration = Duration::from_millis(20);

/// Passes records through a long-lived program in any language, which reads and writes JSON Lines. Records wait for
/// it in a stored queue. One that makes it crash or hang fails, and the program is started again.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecSettings {
    /// The path of the program. No shell is involved. A pushed flow needs it under `allow.programs`.
    program: Program,
    /// Its arguments.
    #[serde(default)]
    args: Vec<String>,
    /// How long it may take to answer its oldest record.
    #[serde(default = "timeout")]
    timeout: Period,
    /// The ports that it emits on. The first is the default, and with none it only consumes.
    #[serde(default = "ports")]
    ports: Vec<String>,
}

fn timeout() -> Period {
    Period::seconds(30)
}

impl Settings for ExecSettings {
    fn check(&self, objections: &mut Objections) {
        check_ports(&self.ports, objections);
        if self.timeout.0.is_zero() {
            objections.error("timeout", "every record would fail", "write a time such as 30s");
        }
        if !self.program.0.is_file() {
            let help = "write its whole path, or one from the flow's folder; PATH is not searched";
            objections.warning(
                "program",
                format!("{} is not there, so records will wait", self.program.0.display()),
                help,
            );
        }
    }

    fn describe(&self) -> Description {
        Description { has_side_effects: true, ..description(&self.ports) }
    }
}

/// A record that the program has been given.
struct Asked {
    id: RecordId,
    answer: Result<Answer, String>,
    is_done: bool,
}

pub struct Exec {
    settings: Arc<ExecSettings>,
    child: Option<Child>,
    /// The first of the waiting records, in order.
    asked: VecDeque<Asked>,
    /// The record that is tried alone.
    suspect: Option<RecordId>,
    deadline: Instant,
}

impl Transform for Exec {
    type Settings = ExecSettings;

    const STATEFUL: bool = true;

    fn open(settings: Arc<ExecSettings>, _: &Session) -> Result<Self> {
        Ok(Self { settings, child: None, asked: VecDeque::new(), suspect: None, deadline: Instant::now() })
    }

    async fn admit(&mut self, waiting: &[Record], session: &mut Session) -> Result<usize> {
        if !self.asked.iter().zip(waiting).all(|(asked, record)| asked.id == record.id) {
            // The queue was purged.
            (self.child, self.asked) = Default::default();
        }
        // Time for which the flow was held back is not the program's.
        self.deadline = Instant::now() + self.settings.timeout.0;
        while self.done() == 0 {
            self.ask(waiting)?;
            if let Err(fault) = self.listen().await {
                self.break_down(fault, session);
            }
        }
        Ok(self.done())
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        while let Some(record) = session.get() {
            let asked = self.asked.pop_front().filter(|asked| asked.id == record.id && asked.is_done);
            conclude(record, asked.context("the program was not asked about this record")?.answer, session);
        }
        Ok(())
    }
}

impl Exec {
    /// How many at the front have their whole answer.
    fn done(&self) -> usize {
        self.asked.iter().take_while(|asked| asked.is_done).count()
    }

    fn ask(&mut self, waiting: &[Record]) -> Result<()> {
        let ExecSettings { program, args, timeout, .. } = &*self.settings;
        let child = match &mut self.child {
            Some(child) => child,
            None => {
                self.deadline = Instant::now() + timeout.0;
                self.child.insert(
                    Child::start(&program.0, args).with_context(|| format!("cannot start {}", program.0.display()))?,
                )
            }
        };
        let window = if self.suspect == waiting.first().map(|record| record.id) { 1 } else { WINDOW };
        for record in waiting.iter().take(window).skip(self.asked.len()) {
            if child.unsent.len() >= WINDOW_BYTES {
                break;
            }
            let written = write_request(record, &mut child.unsent);
            self.asked.push_back(Asked {
                id: record.id,
                is_done: written.is_err(),
                answer: written.map(|()| Answer::default()),
            });
        }
        Ok(())
    }

    /// Returns when all are answered, or the first is and the rest are slow. The error says how the program broke down.
    async fn listen(&mut self) -> Result<(), String> {
        let (mut done, mut held, mut deadline) = (self.done(), 0, self.deadline);
        while done < self.asked.len() && (done == 0 || held < MAX_BYTES.0) {
            let child = self.child.as_mut().expect("it was started to be asked");
            if done > 0 {
                deadline = deadline.min(Instant::now() + GATHERING);
            }
            // A program that writes without pause must not outrun its deadline.
            let in_time = child.has_line() || Instant::now() < deadline;
            let line = if in_time { timeout_at(deadline, child.next_line()).await.ok() } else { None };
            let line = match line {
                Some(line) => line?,
                None if done > 0 => break,
                None => {
                    return Err(format!(
                        "it gave no answer in {}; it must flush its output after each",
                        self.settings.timeout
                    ));
                }
            };
            held += line.len() as u64;
            if held > 3 * MAX_BYTES.0 {
                return Err("it emitted too much without an ack for its oldest record".into());
            }
            self.take_reply(&line, done)?;
            done += self.asked.range(done..).take_while(|asked| asked.is_done).count();
        }
        Ok(())
    }

    fn take_reply(&mut self, line: &[u8], first_open: usize) -> Result<(), String> {
        let Some((id, reply)) = read_reply(line, &self.settings.ports)? else { return Ok(()) };
        let wanted = id.as_str().and_then(|id| id.parse().ok());
        let asked = self.asked.range_mut(first_open..).find(|asked| Some(asked.id) == wanted && !asked.is_done);
        let asked = asked
            .ok_or_else(|| format!("it answered `{:.40}`, which is not the id of an open record", id.to_string()))?;
        match (reply, &mut asked.answer) {
            (Reply::Emit(emission), Ok(answer)) => answer.add(emission, &self.settings.ports)?,
            (Reply::Fail(reason), _) => (asked.answer, asked.is_done) = (Err(reason), true),
            _ => asked.is_done = true,
        }
        Ok(())
    }

    fn break_down(&mut self, fault: String, session: &Session) {
        self.child.take().into_iter().for_each(Child::kill);
        session.context().monitor.count("restarts", 1);
        let (done, reason) = (self.done(), format!("the program failed: {fault}"));
        let oldest = self.asked.get(done).map(|asked| asked.id);
        self.asked.truncate(done);
        match oldest.filter(|_| std::mem::replace(&mut self.suspect, oldest) == oldest) {
            Some(id) => self.asked.push_back(Asked { id, answer: Err(reason), is_done: true }),
            None => session.report(reason),
        }
    }
}
