//! What a step makes of inputs that are zero.
//!
//! A sparse array leaves out its chunks of zeros, and work on them can often be left out too. The
//! cost model asks how likely that is, and `tasks` asks whether it is so for given tiles. Both use
//! the *stored share*: the chance that a tile is not known to be zero. For a given tile it is 0 or 1.
//!
//! The closures here take the position of a term. One that answers for a given tile may have to
//! search, so it is not asked about a second factor once the first is zero.

use einstream_tensor::{Operation, Reduction, Summary};

use super::Term;

impl Term {
    /// The stored share of what a step adds up in one turn, given that of each of its inputs.
    pub(crate) fn stored_share(&self, mut share_of_term: impl FnMut(usize) -> f64) -> f64 {
        let mut share_of_input = |input: usize| share_of_term(self.inputs()[input]);
        match self.operation() {
            Some(Operation::Product { left, right, .. }) => {
                let left_share = left.stored_share(&mut share_of_input);
                if left_share == 0.0 {
                    return 0.0;
                }
                left_share * right.stored_share(share_of_input)
            }
            Some(
                Operation::Sweep { program, reduction: Reduction::Sum }
                | Operation::Summary { program, summary: Summary::GroupSums { .. }, .. },
            ) => program.stored_share(share_of_input),
            // A zero can change a minimum or a maximum, and a load adds nothing up.
            Some(Operation::Sweep { .. } | Operation::Summary { .. }) | None => 1.0,
        }
    }

    /// Whether a step is a sum to which this turn adds only zeros, given which terms are zero.
    pub fn adds_zero(&self, mut is_zero: impl FnMut(usize) -> bool) -> bool {
        self.stored_share(|term| share_of_tile(is_zero(term))) == 0.0
    }

    /// Whether all the values that a step reduces in this turn are zero. Unlike
    /// [`adds_zero`](Self::adds_zero), this can hold of a minimum or a maximum too.
    pub(crate) fn takes_zero(&self, mut is_zero: impl FnMut(usize) -> bool) -> bool {
        let Some(Operation::Sweep { program, .. }) = self.operation() else {
            return self.adds_zero(is_zero);
        };
        program.stored_share(|input| share_of_tile(is_zero(self.inputs()[input]))) == 0.0
    }

    /// Whether a step's result is zero if its sums are, given which terms are zero. That holds of
    /// `2·(A·B)`, never of `exp(A·B)`, and of `A·B + C` where C is zero.
    pub(crate) fn keeps_zero(&self, mut is_zero: impl FnMut(usize) -> bool) -> bool {
        let Some(Operation::Product { finish: Some(finish), .. }) = self.operation() else {
            return true;
        };
        let share_of_input = |input: usize| match self.inputs().get(input) {
            Some(&term) => share_of_tile(is_zero(term)),
            // The input after the step's last is the sum.
            None => 0.0,
        };
        finish.stored_share(share_of_input) == 0.0
    }
}

fn share_of_tile(is_zero: bool) -> f64 {
    if is_zero { 0.0 } else { 1.0 }
}
