//! What a scheduler's members have done, for the report and for rebalancing.

use serde::{Deserialize, Serialize};

use crate::{Backend, DeviceKind};

/// How much of a round's misprediction is believed to last. More follows a device that slows down
/// sooner, and less is steadier under noise.
const LEARNING_RATE: f64 = 0.6;

/// What one back end did in a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceUse {
    /// Its name.
    pub name: String,
    /// Its sort of hardware.
    pub kind: DeviceKind,
    /// The share of the products' arithmetic that it was given.
    pub share: f64,
    /// The time that it was at work.
    pub seconds: f64,
    /// That time over the time that the products took.
    pub efficiency: f64,
}

#[derive(Clone, Copy, Default)]
struct Work {
    /// Multiply-adds.
    points: f64,
    seconds: f64,
}

impl Work {
    fn add(&mut self, points: f64, seconds: f64) {
        self.points += points;
        self.seconds += seconds;
    }
}

#[derive(Clone, Copy, Default)]
struct MemberAccount {
    work: Work,
    /// The logarithm of how many times as long as measured it has lately taken.
    log_slowness: f64,
}

pub struct Account {
    members: Vec<MemberAccount>,
    /// All products, with the time from the start to the end of each.
    total: Work,
    /// Warnings, each once.
    fallbacks: Vec<String>,
}

impl Account {
    pub fn new(member_count: usize, fallbacks: Vec<String>) -> Self {
        let members = vec![MemberAccount::default(); member_count];
        Self { members, total: Work::default(), fallbacks }
    }

    pub fn add_product(&mut self, points: f64, seconds: f64) {
        self.total.add(points, seconds);
    }

    pub fn add_member_work(&mut self, member: usize, points: f64, seconds: f64) {
        self.members[member].work.add(points, seconds);
    }

    pub fn add_fallback(&mut self, warning: String) {
        if !self.fallbacks.contains(&warning) {
            self.fallbacks.push(warning);
        }
    }

    pub fn fallbacks(&self) -> &[String] {
        &self.fallbacks
    }

    /// How many times as long as measured `member` is expected to take.
    pub fn slowness(&self, member: usize) -> f64 {
        self.members[member].log_slowness.exp()
    }

    /// Learns that `member` took `ratio` times as long as was expected of it.
    pub fn learn_slowness(&mut self, member: usize, ratio: f64) {
        self.members[member].log_slowness += LEARNING_RATE * ratio.ln();
    }

    /// What each of `backends`, which are the members, has done. The account then starts anew.
    pub fn take_uses(&mut self, backends: &[&dyn Backend]) -> Vec<DeviceUse> {
        let total = std::mem::take(&mut self.total);
        let fraction = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let mut uses = Vec::with_capacity(backends.len());
        for (backend, member) in backends.iter().zip(&mut self.members) {
            let work = std::mem::take(member).work;
            uses.push(DeviceUse {
                name: backend.name().into(),
                kind: backend.capabilities().kind,
                share: fraction(work.points, total.points),
                seconds: work.seconds,
                efficiency: fraction(work.seconds, total.seconds),
            });
        }
        uses
    }
}
