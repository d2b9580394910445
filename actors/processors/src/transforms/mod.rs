pub fn register(_registry: &mut weirgate_core::Registry) {}
