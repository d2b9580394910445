mod dedupe;
mod field_path;
mod filter;
mod parse;
mod route;
mod set;
mod split;
#[cfg(feature = "processing")]
mod stateful;

pub fn register(registry: &mut weirgate_core::Registry) {
    registry.transform::<parse::Parse>("parse");
    registry.transform::<filter::Filter>("filter");
    registry.transform::<set::Set>("set");
    registry.transform::<route::Route>("route");
    registry.transform::<split::Split>("split");
    registry.transform::<dedupe::Dedupe>("dedupe");
    #[cfg(feature = "processing")]
    stateful::register(registry);
}
