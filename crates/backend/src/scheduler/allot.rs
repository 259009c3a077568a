//! How many indices of the cut axis each member takes, so that all end together.
//!
//! A member that takes `n` indices needs `fixed + n × each` seconds. If all end at the time `t`, each
//! takes `(t − fixed) / each`, and those counts add up to the axis, which gives `t`.
//!
//! With 1000 rows, and two members that need 1 ms and 3 ms a row, `t` is 750 ms: 750 and 250 rows.

/// A member's time for a part of a product.
#[derive(Clone, Copy)]
pub struct PartTime {
    /// For moving the factor that every part needs whole.
    pub fixed_seconds: f64,
    /// For each index that it takes of the cut axis.
    pub seconds_per_index: f64,
    /// The fewest indices that are worth giving it.
    pub min_indices: f64,
}

impl PartTime {
    pub fn seconds(&self, indices: usize) -> f64 {
        self.fixed_seconds + self.seconds_per_index * indices as f64
    }
}

/// The indices that all members together do in a second, once they have started.
pub fn indices_per_second(times: &[Option<PartTime>]) -> f64 {
    times.iter().flatten().map(|time| 1.0 / time.seconds_per_index).sum()
}

/// By member: how many of `count` indices it takes. One whose time is `None` takes none.
pub fn allot(times: &[Option<PartTime>], count: usize) -> Vec<usize> {
    let mut times = times.to_vec();
    loop {
        let shares = even_shares(&times, count);
        let by_share = |a: &usize, b: &usize| shares[*a].total_cmp(&shares[*b]);
        let largest = (0..times.len()).max_by(by_share).unwrap_or(0);
        let has_too_little = |&member: &usize| {
            member != largest && times[member].is_some_and(|time| shares[member] < time.min_indices)
        };
        // Leaving one out raises the others' shares, so they are judged again.
        if let Some(smallest) = (0..times.len()).filter(has_too_little).min_by(by_share) {
            times[smallest] = None;
            continue;
        }
        // The shares are rounded down, and the largest takes what that leaves.
        let mut counts: Vec<usize> = shares.iter().map(|&share| share as usize).collect();
        counts[largest] = 0;
        counts[largest] = count - counts.iter().sum::<usize>();
        return counts;
    }
}

/// The shares with which all end together. That of a member which starts too late is negative.
fn even_shares(times: &[Option<PartTime>], count: usize) -> Vec<f64> {
    let lost_to_starting: f64 =
        times.iter().flatten().map(|time| time.fixed_seconds / time.seconds_per_index).sum();
    let end = (count as f64 + lost_to_starting) / indices_per_second(times);
    let share = |time: PartTime| (end - time.fixed_seconds) / time.seconds_per_index;
    times.iter().map(|time| time.map_or(0.0, share)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(fixed_seconds: f64, seconds_per_index: f64) -> Option<PartTime> {
        Some(PartTime { fixed_seconds, seconds_per_index, min_indices: 40.0 })
    }

    #[test]
    fn devices_end_together() {
        assert_eq!(allot(&[time(0.0, 1.0), time(0.0, 3.0), None], 1000), [750, 250, 0]);
        assert_eq!(allot(&[time(0.0, 1.0), time(200.0, 1.0)], 1000), [600, 400]);
    }

    #[test]
    fn a_device_that_adds_little_gets_nothing() {
        assert_eq!(allot(&[time(0.0, 100.0), time(0.0, 1.0)], 1000), [0, 1000]);
        assert_eq!(allot(&[time(0.0, 1.0), time(5000.0, 0.01)], 1000), [1000, 0]);
        assert_eq!(allot(&[time(0.0, 1.0), time(0.0, 1.0)], 1).iter().sum::<usize>(), 1);
    }
}
