//! How many devices a rollout has reached after each of its waves.

use std::ops::Range;
use std::str::FromStr;

/// A number of devices, or a share of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Count(usize),
    Percent(f64),
}

impl Amount {
    fn of(self, total: usize) -> f64 {
        match self {
            Self::Count(count) => count as f64,
            Self::Percent(percent) => total as f64 * percent / 100.0,
        }
    }

    pub fn at_most(self, total: usize) -> usize {
        self.of(total) as usize
    }
}

impl FromStr for Amount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount = match text.trim().strip_suffix('%') {
            Some(number) => number.trim().parse().ok().filter(|it| (0.0..=100.0).contains(it)).map(Self::Percent),
            None => text.trim().parse().ok().map(Self::Count),
        };
        amount.ok_or_else(|| format!("{text:?} is neither a whole number nor a share from 0% to 100%"))
    }
}

#[derive(Clone, Debug)]
pub struct Waves(Vec<Amount>);

impl FromStr for Waves {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amounts = text.split(',').map(str::parse).collect::<Result<Vec<Amount>, _>>()?;
        let shrinks = |pair: &[Amount]| match *pair {
            [Amount::Count(one), Amount::Count(next)] => next <= one,
            [Amount::Percent(one), Amount::Percent(next)] => next <= one,
            _ => false,
        };
        if amounts.iter().any(|amount| amount.of(1) == 0.0) || amounts.windows(2).any(shrinks) {
            return Err(
                "each wave is a total that includes those before it, so they must grow, as in 1,10%,100%".into()
            );
        }
        Ok(Self(amounts))
    }
}

impl Waves {
    pub fn single() -> Self {
        Self(vec![Amount::Percent(100.0)])
    }

    /// Whether it ends with every device, however many there are.
    pub fn is_complete(&self) -> bool {
        self.0.contains(&Amount::Percent(100.0))
    }

    /// A share is rounded up, and a wave that would add no device is left out.
    pub fn divide(&self, total: usize) -> Vec<Range<usize>> {
        let mut reached = 0;
        let wave = |amount: &Amount| {
            let start = reached;
            reached = (amount.of(total).ceil() as usize).clamp(start, total);
            start..reached
        };
        self.0.iter().map(wave).filter(|wave| !wave.is_empty()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waves_are_totals_and_none_is_empty() {
        let waves: Waves = "1, 10%,100%".parse().unwrap();
        assert_eq!(waves.divide(100), [0..1, 1..10, 10..100]);
        assert_eq!(waves.divide(11), [0..1, 1..2, 2..11]);
        assert_eq!(waves.divide(3), [0..1, 1..3]);
        assert!(waves.divide(0).is_empty() && waves.is_complete());
    }

    #[test]
    fn waves_that_do_not_grow_are_refused() {
        for text in ["", "0", "5,5", "50%,25%,25%", "101%", "-1", "NaN%", "1.5"] {
            assert!(text.parse::<Waves>().is_err(), "{text}");
        }
    }
}
