//! Plans for people to read.
//!
//! The product that `tiling` works through prints as:
//!
//! ```text
//! stage 1 -> C
//!   for each i in 2 tiles of 500, j in 4 tiles of 250
//!   read     A as ik, holding 1 × 3.81 MiB
//!   read     B as jk, holding 2 × 1.91 MiB, 2 times
//!   multiply ik,jk->ij in f64, 2.000e9 flops, holding 1 × 977 KiB
//! ```

use std::collections::BTreeMap;

use einstream_tensor::{Arithmetic, DType, IndexMap, Medium, Operation, Triangle, format_size};

use crate::forest::Forest;
use crate::lanes::{Lanes, Sharing};
use crate::orbits::Orbits;
use crate::plan::{ArrayId, Plan, Stage};
use crate::term::{Label, Term, points};
use crate::tiling::Tree;

/// In a larger stage each letter is used once, since finding which could be used again takes cubic time.
const MAX_TERMS_TO_REUSE_LETTERS: usize = 400;

/// One step, for reports.
#[derive(Clone, Debug)]
pub struct StepSummary {
    /// Its inputs and result in einsum's notation.
    pub expr: String,
    /// The type that it computes in.
    pub dtype: DType,
    /// How it multiplies. A sweep is plain.
    pub arithmetic: Arithmetic,
    /// Its flops, repeats included.
    pub flops: f64,
    /// The number of its stage.
    pub stage: usize,
}

/// A letter for each of `labels`, which are the forest's for those of `tree`: the user's, unless there is none
/// or it would be confused. Two einsums in one stage may both have used `k`, for different labels. That is
/// confusing if one step has both, or if either has a loop, being longer than its one of `tiles`.
pub fn letters(forest: &Forest, labels: &[Label], tree: &Tree, tiles: &[usize]) -> Vec<char> {
    // By letter: the labels that have it.
    let mut taken: BTreeMap<char, Vec<Label>> = BTreeMap::new();
    let is_tiled = |label: Label| tiles[label] < tree.extents[label];
    let would_confuse = |a: Label, b: Label| {
        let has_both = |term: &Term| {
            term.nest_labels().filter(|&&label| label == a || label == b).count() == 2
        };
        is_tiled(a)
            || is_tiled(b)
            || tree.terms.len() > MAX_TERMS_TO_REUSE_LETTERS
            || tree.terms.iter().any(has_both)
    };
    let mut given = Vec::with_capacity(labels.len());
    for (label, &old) in labels.iter().enumerate() {
        let is_clear = |letter: &char| {
            taken
                .get(letter)
                .is_none_or(|others| !others.iter().any(|&other| would_confuse(label, other)))
        };
        let letter = forest.letters[old].filter(is_clear);
        if let Some(letter) = letter {
            taken.entry(letter).or_default().push(label);
        }
        given.push(letter);
    }
    let alphabet = ('a'..='z').chain('A'..='Z').chain('À'..);
    let mut spare = alphabet.filter(|letter| letter.is_alphabetic() && !taken.contains_key(letter));
    given.into_iter().map(|letter| letter.or_else(|| spare.next()).unwrap_or('?')).collect()
}

impl Plan {
    /// The steps in the order that they first run.
    pub fn steps(&self) -> Vec<StepSummary> {
        let mut steps = Vec::new();
        for (number, stage) in self.stages.iter().enumerate() {
            steps.extend(stage.live_steps().filter_map(|at| stage.summary(at, number)));
        }
        steps
    }

    /// The stages as text. `name` describes a source or the output.
    pub fn describe(&self, name: &dyn Fn(ArrayId) -> String) -> String {
        let name_any = |array| match array {
            ArrayId::Temporary(number) => self.describe_temporary(number),
            ArrayId::Source(_) | ArrayId::Output | ArrayId::SideOutput(_) => name(array),
        };
        let mut lines = Vec::new();
        for (number, stage) in self.stages.iter().enumerate() {
            lines.extend(stage.lines(number, &name_any));
        }
        lines.join("\n")
    }

    fn describe_temporary(&self, number: usize) -> String {
        let info = &self.temporaries[number].info;
        let place = if info.medium == Medium::Memory { "memory" } else { "scratch" };
        format!("temporary {} ({} in {place})", number + 1, format_size(info.bytes()))
    }
}

impl Stage {
    /// A summary of the term at position `at`, if it is a step. `stage` is this stage's number.
    pub fn summary(&self, at: usize, stage: usize) -> Option<StepSummary> {
        let term = &self.terms[at];
        let step = term.as_step()?;
        let inputs: Vec<String> = step.inputs.iter().map(|&input| self.subscripts(input)).collect();
        let nest_points = points(term.nest_labels(), &self.extents);
        let (dtype, arithmetic) = match &step.operation {
            Operation::Product { left, arithmetic, .. } => (left.dtype(), *arithmetic),
            Operation::Sweep { program, .. } | Operation::Summary { program, .. } => {
                (program.dtype(), Arithmetic::Plain)
            }
        };
        Some(StepSummary {
            expr: format!("{}->{}", inputs.join(","), self.subscripts(at)),
            dtype,
            arithmetic,
            flops: nest_points * term.flops_per_point() * self.placements[at].passes,
            stage,
        })
    }

    /// A heading, the loops over units, and a line for each term.
    fn lines(&self, number: usize, name: &dyn Fn(ArrayId) -> String) -> Vec<String> {
        let packing = if self.target_views.is_empty() { "" } else { ", packed" };
        let mut lines = vec![format!("stage {} -> {}{packing}", number + 1, name(self.target))];
        let outer_loops = &self.placements[self.result()].outer_loops;
        if !outer_loops.is_empty() {
            lines.push(format!(
                "  for each {}{}",
                self.describe_loops(outer_loops),
                describe_orbits(&self.unit_orbits)
            ));
        }
        if !self.lanes.is_single() {
            let Lanes { count, threads, sharing } = self.lanes;
            let shared = if sharing == Sharing::Units { "the tiles" } else { "the sum" };
            let plural = if threads == 1 { "" } else { "s" };
            lines.push(format!("  {count} lanes of {threads} thread{plural} share {shared}"));
        }
        for at in (0..self.terms.len()).filter(|&at| self.placements[at].is_live()) {
            if let Some(work) = self.describe_work(at, number, name) {
                let rider =
                    self.rider(at).map(|rider| format!(", on the way into {}", name(rider.target)));
                lines.push(format!(
                    "  {work}{}{}",
                    self.describe_placement(at),
                    rider.unwrap_or_default()
                ));
            }
        }
        lines
    }

    /// What a term does; nothing for a load that reads no file, being in memory.
    fn describe_work(
        &self,
        at: usize,
        number: usize,
        name: &dyn Fn(ArrayId) -> String,
    ) -> Option<String> {
        let term = &self.terms[at];
        if let Some(load) = term.as_load() {
            if self.placements[at].buffers == 0 {
                return None;
            }
            let is_half = |view: &IndexMap| matches!(view, IndexMap::UnpackTril(_, Triangle::Half));
            let part = if load.views.iter().any(is_half) { ", the lower half" } else { "" };
            return Some(format!("read     {} as {}{part}", name(load.array), self.subscripts(at)));
        }
        let verb = match term.operation()? {
            Operation::Product { .. } => "multiply",
            Operation::Sweep { .. } => "sweep",
            Operation::Summary { summary, .. } => summary.name(),
        };
        let StepSummary { expr, dtype, arithmetic, flops, .. } = self.summary(at, number)?;
        let precision = arithmetic.name(dtype);
        let is_fast = matches!(arithmetic, Arithmetic::Fast { .. });
        let method = if is_fast { " with fewer multiplications" } else { "" };
        Some(format!("{verb:8} {expr} in {precision}{method}, {flops:.3e} flops"))
    }

    /// The end of a term's line: its buffers, its loops and its repeats.
    fn describe_placement(&self, at: usize) -> String {
        let placement = &self.placements[at];
        let mut text = String::new();
        if placement.buffers > 0 {
            let size = format_size(placement.buffer_bytes as f64);
            text += &format!(", holding {} × {size}", placement.buffers);
        }
        if placement.is_shared || placement.orbit_class.is_some() {
            text += ", shared";
        }
        if placement.owner.is_some() {
            text += ", into the next product's tile";
        }
        if !placement.loops.is_empty() {
            text += &format!(", over {}", self.describe_loops(&placement.loops));
        }
        if at == self.result() {
            text += describe_orbits(&self.turn_orbits);
        }
        if placement.passes > 1.0 {
            text += &format!(", {} times", (placement.passes * 10.0).ceil() / 10.0);
        }
        text
    }

    fn describe_loops(&self, loops: &[Label]) -> String {
        let describe = |&label: &Label| {
            let count = self.tile_count(label);
            format!("{} in {count} tiles of {}", self.letters[label], self.tiles[label])
        };
        loops.iter().map(describe).collect::<Vec<_>>().join(", ")
    }

    /// The subscripts of a term, in the order of its array's axes if it has an array.
    fn subscripts(&self, at: usize) -> String {
        let term = &self.terms[at];
        if let Some(load) = term.as_load() {
            self.spell(load.axes.iter().flatten())
        } else if at == self.result() {
            self.spell(self.target_axes.iter().flatten())
        } else {
            self.spell(&term.labels)
        }
    }

    fn spell<'a>(&self, labels: impl IntoIterator<Item = &'a Label>) -> String {
        labels.into_iter().map(|&label| self.letters[label]).collect()
    }
}

fn describe_orbits(orbits: &Orbits) -> &'static str {
    match (orbits.has_mirrors(), orbits.visit_count() > 1) {
        (false, false) => "",
        (true, false) => ", leaving out mirror images",
        (false, true) => ", each with its transposes",
        (true, true) => ", each with its transposes, leaving out mirror images",
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::example;

    #[test]
    fn the_example_prints_as_the_docs_say() {
        let name = |array| match array {
            ArrayId::Source(0) => "A".to_owned(),
            ArrayId::Source(_) => "B".to_owned(),
            _ => "C".to_owned(),
        };
        let expected = [
            "stage 1 -> C",
            "  for each i in 2 tiles of 500, j in 4 tiles of 250",
            "  read     A as ik, holding 1 × 3.81 MiB",
            "  read     B as jk, holding 2 × 1.91 MiB, 2 times",
            "  multiply ik,jk->ij in f64, 2.000e9 flops, holding 1 × 977 KiB",
        ];
        assert_eq!(example::product(example::TILES).stage.lines(0, &name), expected);
    }
}
