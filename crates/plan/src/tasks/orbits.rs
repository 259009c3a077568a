//! Going through a nest an [orbit](crate::orbits) at a time.

use std::ops::Range;

use einstream_tensor::{Dims, Region};

use super::cursor::Cursor;
use super::{Mirror, Task, Tasks};
use crate::orbits::{Orbits, Permutation, Visit};
use crate::plan::Stage;
use crate::term::Label;

/// Where the walk is within an orbit of one nest.
#[derive(Default)]
pub struct OrbitWalk {
    /// The orbit's first point, at which the loops stand.
    home: Dims<usize>,
    /// The points that are still to be computed, the next last.
    visits: Vec<Visit>,
    /// The symmetries that lead from the present point to those that it stands for; `None` between points.
    pub mirrors: Option<Vec<Permutation>>,
}

/// What came of going to a nest's next point.
#[derive(PartialEq, Eq)]
pub enum Arrival {
    /// The loops stand at a point that another orbit's walk has covered, or will.
    PassedOver,
    NewOrbit,
    SameOrbit,
}

impl OrbitWalk {
    /// Moves `cursor` to the next point of the present orbit, or begins the orbit that it stands at.
    pub fn arrive(&mut self, orbits: &Orbits, loops: &[Label], cursor: &mut Cursor<'_>) -> Arrival {
        let mut arrival = Arrival::SameOrbit;
        if self.visits.is_empty() {
            self.home = cursor.point(loops);
            self.visits = orbits.visits(loops, &self.home);
            self.visits.reverse();
            arrival = Arrival::NewOrbit;
        }
        let Some(Visit { point, mirrors }) = self.visits.pop() else { return Arrival::PassedOver };
        cursor.go_to(loops, &point);
        self.mirrors = Some(mirrors);
        arrival
    }

    /// Ends the present point, if there is one. Returns whether its orbit is over, so that the loops go on.
    pub fn leave(&mut self, loops: &[Label], cursor: &mut Cursor<'_>) -> bool {
        if self.mirrors.take().is_some() {
            cursor.go_to(loops, &self.home);
        }
        self.visits.is_empty()
    }
}

impl Stage {
    /// By lane: the turns that it does of `round` of a shared sum. An orbit is computed at its first turn and
    /// passed over at the others, so with orbits the slices are equal in work and not in length.
    pub fn slices(&self, round: Range<usize>) -> Vec<Range<usize>> {
        let count = self.lanes.count;
        if self.turn_orbits.is_trivial() {
            return (0..count).map(|lane| self.lanes.slice(round.clone(), lane)).collect();
        }
        let loops = &self.placements[self.result()].loops;
        let mut cursor = Cursor::new(self);
        // By count: the points that so many of the round's turns compute.
        let mut points_before = vec![0];
        for turn in round.clone() {
            cursor.seek(loops, turn);
            let points = self.turn_orbits.visits(loops, &cursor.point(loops)).len();
            points_before.push(points_before[turn - round.start] + points);
        }
        let total = points_before[round.len()];
        let mut slices = Vec::with_capacity(count);
        let mut start = 0;
        for lanes_done in 1..count {
            let even_end =
                points_before.partition_point(|&points| points * count < total * lanes_done);
            // Each lane has a turn.
            let end = even_end.clamp(start + 1, round.len() - (count - lanes_done));
            slices.push(round.start + start..round.start + end);
            start = end;
        }
        slices.push(round.start + start..round.end);
        slices
    }
}

impl Tasks<'_> {
    /// The units that the present one stands for.
    pub(super) fn unit_mirrors(&self) -> Vec<Mirror> {
        let axes = &self.stage.target_axes;
        let region = self.unit_region();
        let mirror = |symmetry: &Permutation| {
            let origin = |(axis, label): (usize, &Option<Label>)| {
                let image = label.and_then(|label| {
                    axes.iter().position(|&other| other == Some(symmetry.of(label)))
                });
                image.unwrap_or(axis)
            };
            let axes: Dims<usize> = axes.iter().enumerate().map(origin).collect();
            let select = |dims: &[usize]| axes.iter().map(|&axis| dims[axis]).collect();
            Mirror {
                region: Region { start: select(&region.start), shape: select(&region.shape) },
                axes,
            }
        };
        self.unit_walk.mirrors.iter().flatten().map(mirror).collect()
    }

    /// The task that frees the remembered tiles, in a stage that remembers any. A lane may still hold those
    /// of its last portion, of which these tasks know nothing.
    pub(super) fn forget(&mut self) -> Option<Task> {
        self.stage.placements.iter().find_map(|placement| placement.orbit_class)?;
        self.remembered.clear();
        for (kept, placement) in self.kept_tiles.iter_mut().zip(&self.stage.placements) {
            if placement.orbit_class.is_some() {
                *kept = None;
            }
        }
        Some(Task::Forget)
    }

    /// The task that takes up the present tile of the term at `at`, if it is remembered. If it is not but
    /// will be, that is noted.
    pub(super) fn recall(&mut self, at: usize) -> Option<Task> {
        let class = self.stage.placements[at].orbit_class?;
        let point = self.cursor.point(&self.stage.terms[at].labels);
        let points = self.remembered.entry(class).or_default();
        let number = points.iter().position(|known| *known == point);
        if number.is_none() {
            points.push(point);
        }
        Some(Task::Recall { term: at, number: number? })
    }
}
