mod file_out;
mod line;
mod stdout;
mod worker;

pub use self::file_out::place::PathTemplate;

pub fn register(registry: &mut weirgate_core::Registry) {
    registry.sink::<file_out::FileOut>("file_out");
    registry.sink::<stdout::Stdout>("stdout");
}
