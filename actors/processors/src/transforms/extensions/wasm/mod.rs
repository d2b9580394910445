mod host;

use std::num::NonZeroU64;
use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, bail};
use schemars::JsonSchema;
use serde::Deserialize;
use wasmi::{CompilationMode, Config, Engine, Linker, Module, Store, StoreLimitsBuilder, TrapCode, TypedFunc};
use weirgate_core::settings::{Description, Objections};
use weirgate_core::{ByteSize, FilePath, Record, Session, Settings, Transform, Value, json};

use self::host::Host;
use super::{Answer, MAX_BYTES, check_ports, conclude, description, ports};

const MAX_MODULE: ByteSize = ByteSize(16 << 20);
/// What a module emits for a whole batch is in memory at once.
const MAX_FOR_A_BATCH: ByteSize = ByteSize(64 << 20);
const MAX_TABLE_ELEMENTS: usize = 100_000;

/// Runs a WebAssembly module's `process` for each record. The module reaches nothing but the record, and one that
/// loops or traps fails that record and is started afresh.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WasmSettings {
    /// The `.wasm` file. It travels with a pushed flow.
    module: FilePath,
    /// Settings of the module's own, which it reads as JSON.
    config: Option<Value>,
    /// About how many instructions it may run for one record.
    #[serde(default = "fuel")]
    fuel: NonZeroU64,
    /// The most memory that it may have.
    #[serde(default = "memory")]
    memory: ByteSize,
    /// The ports that it emits on. The first is the default.
    #[serde(default = "ports")]
    ports: Vec<String>,
}

fn fuel() -> NonZeroU64 {
    const { NonZeroU64::new(10_000_000).unwrap() }
}

fn memory() -> ByteSize {
    ByteSize(16 << 20)
}

impl Settings for WasmSettings {
    fn check(&self, objections: &mut Objections) {
        check_ports(&self.ports, objections);
    }

    fn describe(&self) -> Description {
        Description { is_heavy: true, ..description(&self.ports) }
    }
}

type Running = (Store<Host>, TypedFunc<(), ()>);

pub struct Wasm {
    settings: Arc<WasmSettings>,
    module: Module,
    linker: Linker<Host>,
    /// Dropped after a trap, since its memory may be in any state.
    running: Option<Running>,
}

impl Transform for Wasm {
    type Settings = WasmSettings;

    fn open(settings: Arc<WasmSettings>, session: &Session) -> Result<Self> {
        Self::load(&settings, session).with_context(|| format!("cannot use the module {}", settings.module.display()))
    }

    fn process(&mut self, session: &mut Session) -> Result<()> {
        let mut emitted = 0;
        while let Some(record) = session.get() {
            if emitted > MAX_FOR_A_BATCH.0 {
                session.fail(record, format_args!("the module emitted over {MAX_FOR_A_BATCH} for one batch"));
                continue;
            }
            let answer = self.run(&record, session);
            emitted += answer.as_ref().map_or(0, |it| it.bytes + (it.emissions.len() * size_of::<Record>()) as u64);
            conclude(record, answer.map_err(|error| format!("{error:#}")), session);
        }
        Ok(())
    }
}

impl Wasm {
    fn load(settings: &Arc<WasmSettings>, session: &Session) -> Result<Self> {
        let code = crate::transforms::read_file(&settings.module, MAX_MODULE)?;
        if !code.starts_with(b"\0asm") {
            bail!("it is not binary WebAssembly; compile it first");
        }
        // Compiling lazily would be charged to the fuel of whichever record came first.
        let engine = Engine::new(Config::default().consume_fuel(true).compilation_mode(CompilationMode::Eager));
        let module = Module::new(&engine, code)?;
        if let Some(import) = module.imports().find(|import| import.module() != host::MODULE) {
            let (from, name) = (import.module(), import.name());
            bail!("it imports `{from}.{name}`, and there is only `{}`; build it without WASI", host::MODULE);
        }
        let mut wasm = Self { settings: settings.clone(), module, linker: host::linker(&engine)?, running: None };
        wasm.running = Some(wasm.start(session)?);
        Ok(wasm)
    }

    fn start(&self, session: &Session) -> Result<Running> {
        let memory = usize::try_from(self.settings.memory.0).unwrap_or(usize::MAX);
        let limits =
            StoreLimitsBuilder::new().memory_size(memory).memories(1).tables(4).table_elements(MAX_TABLE_ELEMENTS);
        let config = json::to_vec(self.settings.config.as_ref().unwrap_or(&Value::Null)).into();
        let host = Host::new(
            self.settings.clone(),
            config,
            limits.trap_on_grow_failure(true).build(),
            &session.context().monitor,
        );
        let mut store = Store::new(self.linker.engine(), host);
        store.limiter(|host| &mut host.limits);
        store.set_fuel(self.settings.fuel.get())?;
        let instance =
            self.linker.instantiate_and_start(&mut store, &self.module).map_err(|error| self.explain(&error))?;
        store.data_mut().memory = Some(instance.get_memory(&store, "memory").context("it exports no `memory`")?);
        if let Ok(initialize) = instance.get_typed_func::<(), ()>(&store, "_initialize") {
            initialize.call(&mut store, ()).map_err(|error| self.explain(&error))?;
        }
        let process = instance.get_typed_func(&store, "process").ok();
        Ok((store, process.context("it exports no function `process` that takes and returns nothing")?))
    }

    fn run(&mut self, record: &Record, session: &Session) -> Result<Answer> {
        let content = record.content.to_bytes(MAX_BYTES.0)?;
        let (mut store, process) = self.running.take().map_or_else(|| self.start(session), Ok)?;
        store.data_mut().begin(record, content);
        store.set_fuel(self.settings.fuel.get())?;
        let ran = process.call(&mut store, ());
        let answer = store.data_mut().end();
        match ran {
            Ok(()) => self.running = Some((store, process)),
            // A module's panic handler gives its reason, and then traps.
            Err(error) if answer.is_ok() => return Err(self.explain(&error)),
            Err(_) => {}
        }
        answer.map_err(anyhow::Error::msg)
    }

    fn explain(&self, error: &wasmi::Error) -> anyhow::Error {
        let text = error.to_string();
        match error.as_trap_code() {
            Some(TrapCode::OutOfFuel) => anyhow!("the module used up its `fuel` of {}", self.settings.fuel),
            _ if text.contains("limit") => {
                anyhow!("the module wants more than its `memory` of {}", self.settings.memory)
            }
            _ => anyhow!("the module failed: {text}"),
        }
    }
}
