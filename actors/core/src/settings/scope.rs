//! What settings types know, and tell, while they are being read. serde has no way to pass it, hence a thread-local.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Finding, Node, Span};
use crate::Device;
use crate::expr::FieldUse;

thread_local!(static SCOPE: RefCell<Scope> = RefCell::default());

/// What one processor's settings refer to.
#[derive(Clone, Default)]
pub struct Reach {
    pub fields: Vec<Arc<FieldUse>>,
    /// Where each of `fields` that names a part of the content is written.
    pub content_fields: Vec<(Arc<FieldUse>, Span)>,
    pub files: Vec<(PathBuf, Span)>,
    pub programs: Vec<(PathBuf, Span)>,
    pub warnings: Vec<Finding>,
}

#[derive(Default)]
pub struct Scope {
    pub device: Arc<Device>,
    /// Keys that the engine takes off a processor before its own settings are read. They count as suggestions.
    pub engine_keys: Vec<String>,
    pub(crate) reach: Reach,
    /// The value that was read last.
    pub(crate) current: Option<Node>,
}

impl Scope {
    pub fn new(device: &Arc<Device>) -> Self {
        Self { device: device.clone(), ..Self::default() }
    }

    pub fn enter<T>(self, read: impl FnOnce() -> T) -> (T, Reach) {
        let outer = SCOPE.replace(self);
        let result = read();
        (result, SCOPE.replace(outer).reach)
    }

    /// The device for which settings are being read.
    pub fn device() -> Arc<Device> {
        Self::with(|scope| scope.device.clone())
    }

    pub(crate) fn with<T>(visit: impl FnOnce(&mut Self) -> T) -> T {
        SCOPE.with_borrow_mut(visit)
    }

    pub(crate) fn warn(&mut self, message: String, help: String) {
        if let Some(node) = &self.current {
            self.reach.warnings.push(Finding::warning(&node.span, message).help(help));
        }
    }
}
