//! Telling a regression from noise.

use super::{Measurement, Results};

/// The least slowdown that counts.
const THRESHOLD: f64 = 1.1;

/// How one case has changed.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Change {
    /// The case's name.
    pub name: String,
    /// The new median time over the old.
    pub slowdown: f64,
    /// Whether the slowdown is real.
    #[serde(rename = "regression")]
    pub is_regression: bool,
}

/// The cases that both runs have. A slowdown is real if it is over a tenth, if the machine's own
/// roofline does not explain it, and if every new time is longer than every old one.
pub fn compare(old: &Results, new: &Results) -> Vec<Change> {
    let change = |new: &Measurement| {
        let old = old.cases.iter().find(|old| old.name == new.name)?;
        let slowdown = new.seconds / old.seconds;
        let is_regression = slowdown.min(old.roofline_share / new.roofline_share) > THRESHOLD
            && new.min_seconds > old.max_seconds;
        Some(Change { name: new.name.clone(), slowdown, is_regression })
    };
    new.cases.iter().filter_map(change).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Results in the first version of the format, which every later release must read.
    fn sample() -> Results {
        serde_json::from_str(include_str!("../../../../tests/samples/bench-1.json")).unwrap()
    }

    fn is_flagged(factor: f64, machine_factor: f64, min_factor: f64) -> bool {
        let mut new = sample();
        let case = &mut new.cases[0];
        (case.seconds, case.min_seconds) = (case.seconds * factor, case.max_seconds * min_factor);
        case.roofline_share *= machine_factor / factor;
        compare(&sample(), &new)[0].is_regression
    }

    #[test]
    fn only_a_clear_slowdown_of_the_program_is_a_regression() {
        assert!(is_flagged(1.5, 1.0, 1.01));
        assert!(!is_flagged(1.05, 1.0, 1.01), "too small");
        assert!(!is_flagged(1.5, 1.5, 1.01), "the machine is slower too");
        assert!(!is_flagged(1.5, 1.0, 0.99), "the spreads overlap");
    }
}
