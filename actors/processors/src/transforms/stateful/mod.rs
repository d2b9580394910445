//! Transforms that remember. All but `throttle` are a [rule](rule::Rule) for one key, which [`Keyed`] runs for many.

mod alarm;
mod deadband;
mod held;
mod inherited;
mod key;
mod keyed;
mod latest;
mod merge;
mod rule;
mod sample;
#[cfg(test)]
mod tests;
mod throttle;
mod window;

pub use self::key::Key;
use self::keyed::Keyed;

pub fn register(registry: &mut weirgate_core::Registry) {
    register_rule::<window::WindowSettings>(registry);
    register_rule::<deadband::DeadbandSettings>(registry);
    register_rule::<latest::LatestSettings>(registry);
    register_rule::<alarm::AlarmSettings>(registry);
    registry.transform::<throttle::Throttle>("throttle");
    register_rule::<sample::SampleSettings>(registry);
    register_rule::<merge::MergeSettings>(registry);
}

fn register_rule<R: rule::Rule>(registry: &mut weirgate_core::Registry) {
    registry.transform::<Keyed<R>>(R::TYPE);
}

/// Refuses a period that would keep a timer firing without pause.
fn check_period(
    objections: &mut weirgate_core::settings::Objections,
    key: &str,
    period: Option<weirgate_core::Period>,
) {
    if period.is_some_and(|period| period.0.as_millis() == 0) {
        objections.error(key, "the shortest time is 1ms", "write a time such as 30s");
    }
}
