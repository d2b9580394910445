use weirgate_core::Monitor;

/// What keeps a processor from working. It stands in the status, and is logged only when it changes.
pub struct Trouble {
    monitor: Monitor,
    current: Option<String>,
}

impl Trouble {
    pub fn new(monitor: &Monitor) -> Self {
        Self { monitor: monitor.clone(), current: None }
    }

    pub fn set(&mut self, trouble: Option<String>) {
        if trouble == self.current {
            return;
        }
        match &trouble {
            Some(trouble) => self.monitor.report(trouble),
            None => tracing::info!(parent: self.monitor.span(), "the problem is over"),
        }
        self.monitor.set_problem(trouble.clone());
        self.current = trouble;
    }
}
