//! Arithmetic with no memory traffic: the roof of a roofline.

use std::hint::black_box;
use std::marker::PhantomData;

use crate::address::Address;
use crate::isa::{MultiplyAdd, Routine};

/// Independent sums: enough to hide the latency of a multiply-add on two ports.
pub const CHAINS: usize = 12;

/// Does [`CHAINS`] vector multiply-adds, as many times as its argument says.
pub struct Peak<V>(PhantomData<V>);

impl<V: MultiplyAdd> Routine for Peak<V> {
    type Arguments = usize;

    #[inline(always)]
    unsafe fn run(&rounds: &usize) {
        let mut zero = black_box([0u8; 8]);
        // SAFETY: the caller vouches for the instruction set, and `zero` holds one element.
        unsafe {
            let factor = V::splat(Address(zero.as_mut_ptr()));
            let mut sums = black_box([V::zero(); CHAINS]);
            for _ in 0..rounds {
                for sum in &mut sums {
                    *sum = factor.add_product(*sum, factor);
                }
            }
            black_box(sums);
        }
    }
}
