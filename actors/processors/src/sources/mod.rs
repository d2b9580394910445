mod generate;

pub fn register(registry: &mut weirgate_core::Registry) {
    registry.source::<generate::Generate>("generate");
}
