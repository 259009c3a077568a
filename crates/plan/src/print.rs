//! Plans for people to read.

use std::fmt::Write;

use einstream_tensor::{Medium, Operation, format_size};

use crate::plan::{ArrayId, Plan, Stage};
use crate::term::{Forest, Label};

/// One step, for reports.
#[derive(Clone, Debug)]
pub struct StepSummary {
    /// Its inputs and result in einsum's notation.
    pub expr: String,
    /// The name of its arithmetic. Complex steps give that of their parts.
    pub precision: &'static str,
    /// Its arithmetic, repeats included.
    pub flops: f64,
    /// The number of its stage.
    pub stage: usize,
}

/// A letter for each of `labels`: the user's, unless there is none or it is taken.
pub fn letters(forest: &Forest, labels: &[Label]) -> Vec<char> {
    let mut taken = std::collections::BTreeSet::new();
    let given: Vec<_> =
        labels.iter().map(|&l| forest.letters[l].filter(|&letter| taken.insert(letter))).collect();
    let mut spare = ('a'..='z')
        .chain('A'..='Z')
        .chain('À'..)
        .filter(|c| c.is_alphabetic() && !taken.contains(c));
    given.into_iter().map(|letter| letter.or_else(|| spare.next()).unwrap_or('?')).collect()
}

impl Stage {
    fn spell<'a>(&self, labels: impl IntoIterator<Item = &'a Label>) -> String {
        labels.into_iter().map(|&label| self.letters[label]).collect()
    }

    /// The subscripts of a term as its array has them.
    fn subscripts(&self, at: usize) -> String {
        match self.terms[at].as_load() {
            Some(load) => self.spell(load.axes.iter().flatten()),
            None if at + 1 == self.terms.len() => self.spell(self.target_axes.iter().flatten()),
            None => self.spell(&self.terms[at].labels),
        }
    }

    /// The term `at` if it is a step. `stage` is this one's number.
    pub fn summary(&self, at: usize, stage: usize) -> Option<StepSummary> {
        let term = &self.terms[at];
        let step = term.as_step()?;
        let inputs: Vec<_> = step.inputs.iter().map(|&input| self.subscripts(input)).collect();
        let points: f64 =
            term.labels.iter().chain(&step.reduced).map(|&l| self.extents[l] as f64).product();
        Some(StepSummary {
            expr: format!("{}->{}", inputs.join(","), self.subscripts(at)),
            precision: match &step.operation {
                Operation::Product { precision: Some(precision), .. } => precision.name(),
                Operation::Sweep { program, .. } | Operation::Product { left: program, .. } => {
                    program.dtype().real().short_name()
                }
            },
            flops: points * term.flops_per_point() * self.placements[at].passes,
            stage,
        })
    }

    fn loops(&self, labels: &[Label]) -> String {
        let describe = |&label: &Label| {
            let count = self.extents[label].div_ceil(self.tiles[label]);
            format!("{} in {count} tiles of {}", self.letters[label], self.tiles[label])
        };
        labels.iter().map(describe).collect::<Vec<_>>().join(", ")
    }
}

impl Plan {
    /// The steps in the order that they first run.
    pub fn steps(&self) -> Vec<StepSummary> {
        let stages = self.stages.iter().enumerate();
        stages
            .flat_map(|(index, stage)| {
                (0..stage.terms.len()).filter_map(move |at| stage.summary(at, index))
            })
            .collect()
    }

    /// The stages as text. `name` describes a source or the output.
    pub fn describe(&self, name: &dyn Fn(ArrayId) -> String) -> String {
        let name = |array| match array {
            ArrayId::Temporary(number) => {
                let info = &self.temporaries[number].info;
                let place = if info.medium == Medium::Memory { "memory" } else { "scratch" };
                format!("temporary {} ({} in {place})", number + 1, format_size(info.bytes()))
            }
            _ => name(array),
        };
        let mut lines = Vec::new();
        for (index, stage) in self.stages.iter().enumerate() {
            lines.push(format!("stage {} -> {}", index + 1, name(stage.target)));
            if let Some(last) = stage.placements.last().filter(|last| !last.outer_loops.is_empty())
            {
                lines.push(format!("  for each {}", stage.loops(&last.outer_loops)));
            }
            for (at, (term, placement)) in stage.terms.iter().zip(&stage.placements).enumerate() {
                let mut line = match (term.as_load(), stage.summary(at, index)) {
                    (Some(load), _) if placement.buffers > 0 => {
                        format!("  read     {} as {}", name(load.array), stage.subscripts(at))
                    }
                    (_, Some(step)) => {
                        let is_product = matches!(term.as_step(), Some(s) if matches!(s.operation, Operation::Product { .. }));
                        let verb = if is_product { "multiply" } else { "sweep   " };
                        format!(
                            "  {verb} {} in {}, {:.3e} flops",
                            step.expr, step.precision, step.flops
                        )
                    }
                    _ => continue,
                };
                if placement.buffers > 0 {
                    let tile = format_size(placement.buffer_bytes as f64);
                    _ = write!(line, ", holding {} × {tile}", placement.buffers);
                }
                if !placement.loops.is_empty() {
                    _ = write!(line, ", over {}", stage.loops(&placement.loops));
                }
                if placement.passes > 1.0 {
                    _ = write!(line, ", {} times", placement.passes);
                }
                lines.push(line);
            }
        }
        lines.join("\n")
    }
}
