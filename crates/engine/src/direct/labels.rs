//! From the labels and the layouts of two operands to the loops of their product.

use einstream_backend::Loop;
use einstream_plan::Label;
use einstream_tensor::{Dims, Layout, Order};
use smallvec::SmallVec;

/// A label that only one operand has is summed before the product, unless the product has at most this many points.
const MAX_POINTS_WITH_LONE_SUM: f64 = 4096.0;

/// An einsum of two operands, whatever their extents.
#[derive(Clone, Debug)]
pub struct PairLabels {
    /// By operand: the label on each axis.
    pub inputs: [Dims<Label>; 2],
    /// The same for the result.
    pub output: Dims<Label>,
}

/// Such an einsum on operands of known layouts.
pub struct PairLoops {
    /// The result's, from its fastest axis on, and then those that sum. None has an extent of 1.
    pub(super) loops: SmallVec<[Loop; 8]>,
    /// The result's shape.
    pub shape: Dims<usize>,
    /// Its multiply-adds.
    pub(super) points: f64,
}

impl PairLabels {
    /// That of `numpy.tensordot`, which sums over each axis in `summed[0]` of the first operand together with
    /// the one in `summed[1]` of the second. `None` if they are not distinct axes.
    pub fn of_tensordot(ranks: [usize; 2], summed: [&[usize]; 2]) -> Option<Self> {
        let left: Dims<Label> = (0..ranks[0]).collect();
        let mut right: Dims<Label> = (ranks[0]..ranks[0] + ranks[1]).collect();
        for (&left_axis, &right_axis) in summed[0].iter().zip(summed[1]) {
            *right.get_mut(right_axis)? = *left.get(left_axis)?;
        }
        let output: Dims<Label> =
            left.iter().chain(&right).copied().filter(|label| !summed[0].contains(label)).collect();
        let count = summed[0].len();
        let are_distinct =
            count == summed[1].len() && output.len() + 2 * count == ranks[0] + ranks[1];
        are_distinct.then_some(Self { inputs: [left, right], output })
    }

    /// The loops for a dense result in `order`. `None` if the operands are empty, broadcast or do not agree.
    pub fn loops(&self, layouts: [&Layout; 2], order: Order) -> Option<PairLoops> {
        // The output's labels come first, as it has them. An extent of zero is one that is not known yet.
        let mut labels: SmallVec<[Label; 16]> = SmallVec::from_slice(&self.output);
        let mut loops: SmallVec<[Loop; 8]> =
            SmallVec::from_elem(Loop { extent: 0, strides: [0; 3] }, labels.len());
        for (operand, (own_labels, layout)) in self.inputs.iter().zip(layouts).enumerate() {
            if own_labels.len() != layout.shape.len() {
                return None;
            }
            let axes = layout.shape.iter().zip(&layout.strides);
            for (&label, (&extent, &stride)) in own_labels.iter().zip(axes).rev() {
                let at = labels.iter().position(|&known| known == label).unwrap_or_else(|| {
                    labels.push(label);
                    loops.push(Loop { extent: 0, strides: [0; 3] });
                    labels.len() - 1
                });
                let axis = &mut loops[at];
                if extent == 0 || (axis.extent != 0 && axis.extent != extent) {
                    return None;
                }
                axis.extent = extent;
                // The stride of a single index may be anything.
                axis.strides[operand] += if extent > 1 { stride } else { 0 };
            }
        }

        let kept = &mut loops[..self.output.len()];
        let shape = kept.iter().map(|axis| axis.extent).collect();
        if order == Order::RowMajor {
            kept.reverse();
        }
        let mut stride = layouts[0].dtype.size() as isize;
        for axis in kept {
            axis.strides[2] = stride;
            stride = stride.checked_mul(axis.extent as isize)?;
        }
        loops.retain(|axis| axis.extent > 1);
        let points = loops.iter().map(|axis| axis.extent as f64).product();
        let is_lone_sum = |axis: &Loop| matches!(axis.strides, [0, _, 0] | [_, 0, 0]);
        if points > MAX_POINTS_WITH_LONE_SUM && loops.iter().any(is_lone_sum) {
            return None;
        }
        Some(PairLoops { loops, shape, points })
    }
}
