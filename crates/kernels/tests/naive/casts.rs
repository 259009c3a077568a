//! Conversions between types, against those of single numbers.

use einstream_kernels::MIN_WORKSPACE_BYTES;
use einstream_tensor::types::{Complex64, bf16, f16};
use einstream_tensor::{DType, Element, Layout, Operation, Program, Reduction, Scalar};
use fastrand::Rng;

use crate::array::Array;
use crate::reference::Case;
use crate::{ARITHMETIC, sets};

fn vector(dtype: DType, bytes: Vec<u8>) -> Array {
    Array { layout: Layout::row_major(dtype, &[bytes.len() / dtype.size()]), bytes }
}

/// Converts the elements in `bytes` on every set. They must have the expected bits, or both be NaN.
fn check(from: DType, to: DType, bytes: Vec<u8>) {
    let input = &vector(from, bytes);
    let mut expected = vec![0; input.layout.shape[0] * to.size()];
    for (from_bytes, to_bytes) in
        input.bytes.chunks(from.size()).zip(expected.chunks_mut(to.size()))
    {
        Scalar::read(from, from_bytes).write(to, to_bytes);
    }
    let program = Program::input(0, if to.arithmetic() == to { to } else { from });
    let operation = &Operation::Sweep { program, reduction: Reduction::Sum };
    let output = &vector(to, vec![0xff; expected.len()]);
    let case = Case { operation, inputs: &[input], output, accumulate: false };
    let is_nan = |bytes: &[u8]| Complex64::from_scalar(Scalar::read(to, bytes)).is_nan();
    for set in sets() {
        let (found, _) = case.run(set, MIN_WORKSPACE_BYTES, &mut Rng::with_seed(0));
        let pairs = found.bytes.chunks(to.size()).zip(expected.chunks(to.size()));
        for (index, (found, expected)) in pairs.enumerate() {
            assert!(
                found == expected || (is_nan(found) && is_nan(expected)),
                "{} from {from} to {to} on {}: {found:?} for {expected:?}",
                input.get(&[index]),
                set.name()
            );
        }
    }
}

#[test]
fn any_bits_between_any_types() {
    let rng = &mut Rng::with_seed(0);
    for arithmetic in ARITHMETIC {
        for other in DType::all() {
            for (from, to) in [(other, arithmetic), (arithmetic, other)] {
                let mut bytes = vec![0; 203 * from.size()];
                rng.fill(&mut bytes);
                check(from, to, bytes);
            }
        }
    }
}

#[test]
fn every_half_precision_number_widens() {
    let all: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    for from in [DType::F16, DType::BF16] {
        for to in [DType::F32, DType::F64] {
            check(from, to, all.clone());
        }
    }
}

/// Each number of the narrow type, the tie above it, and the neighbours of both.
#[test]
fn every_tie_rounds_to_even() {
    let of_f16: fn(u16) -> f32 = |bits| f16::from_bits(bits).to_f32();
    let of_bf16: fn(u16) -> f32 = |bits| bf16::from_bits(bits).to_f32();
    for (to, widen) in [(DType::F16, of_f16), (DType::BF16, of_bf16)] {
        let mut bytes = Vec::new();
        for bits in 0..u16::MAX {
            let number = widen(bits);
            // Above the greatest number, the step is the same as below it.
            let other = if widen(bits + 1).is_finite() { bits + 1 } else { bits.saturating_sub(1) };
            let tie = number + ((widen(other) - number) / 2.0).copysign(number);
            for value in [number, tie] {
                let near = [value.next_down(), value, value.next_up()];
                bytes.extend(near.iter().flat_map(|value| value.to_ne_bytes()));
            }
        }
        check(DType::F32, to, bytes);
    }
}
