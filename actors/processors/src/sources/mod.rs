mod file_in;
mod generate;

pub fn register(registry: &mut weirgate_core::Registry) {
    registry.source::<file_in::FileIn>("file_in");
    registry.source::<generate::Generate>("generate");
}
