//! What is verified of a task's programs before any `unsafe` code relies on them. The views are
//! verified by [`Nest::new`](crate::nest::Nest::new).
//!
//! The planner makes only programs that pass, so a failure is a bug, and panics.

use einstream_tensor::{Operation, Program};

use crate::Task;

/// Verifies each program of `operation`.
pub fn operation(operation: &Operation, task: &Task<'_>) {
    match operation {
        Operation::Sweep { program: values, .. } => program(values, task.inputs.len()),
        Operation::Product { left, right, finish: finishing, .. } => {
            program(left, task.inputs.len());
            program(right, task.inputs.len());
            if let Some(finishing) = finishing {
                finish(finishing, task);
            }
        }
    }
}

/// Verifies a product's `finish`, which reads the sum as the input after the task's last.
pub fn finish(finishing: &Program, task: &Task<'_>) {
    program(finishing, task.inputs.len() + 1);
    // It runs once for each element of the output, also where the sum is empty. A view along an empty
    // nest has no elements, and fits any memory, so its bounds are checked without the summed axes.
    let output = &task.output.layout;
    if !output.shape.contains(&0) {
        return;
    }
    for number in finishing.inputs().filter(|&number| number < task.inputs.len()) {
        let input = &task.inputs[number];
        let mut layout = input.layout.clone();
        for (extent, &stride) in layout.shape.iter_mut().zip(&output.strides) {
            if stride == 0 {
                *extent = 1;
            }
        }
        // A decoder checks its own bounds.
        let is_encoded = matches!(task.encodings.get(number), Some(Some(_)));
        assert!(is_encoded || layout.fits(input.bytes.len()), "a view leaves its memory");
    }
}

fn program(program: &Program, inputs: usize) {
    if let Err(fault) = program.check(inputs) {
        panic!("{fault}");
    }
}
