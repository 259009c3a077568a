//! What is verified of a task's programs before any `unsafe` code relies on them. The views are
//! verified by [`Nest::new`](crate::nest::Nest::new).
//!
//! The planner makes only programs that pass, so a failure is a bug, and panics.

use einstream_tensor::{DType, Numbering, Operation, Program, Summary};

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
        Operation::Summary { program: values, summary: kind, numbering } => {
            program(values, task.inputs.len());
            summary(*kind, values.dtype(), numbering, task);
        }
    }
}

/// Verifies that the output has the slots of a summary of values of `dtype`, and that none beyond them is reached.
fn summary(summary: Summary, dtype: DType, numbering: &Numbering, task: &Task<'_>) {
    let output = &task.output.layout;
    assert_eq!(summary.result_type(dtype), Some(output.dtype), "a summary has the wrong type");
    assert!(summary.slots() > 0 && !output.shape.contains(&0), "a summary is empty");
    let kept_axes = output.shape.len() - numbering.steps.len();
    for (axis, (&extent, &stride)) in output.shape.iter().zip(&output.strides).enumerate() {
        assert!(
            extent == 1 || (stride != 0) == (axis < kept_axes),
            "a summary's axes are out of order"
        );
    }
    let has_slots = summary.slots() == 1 || (kept_axes > 0 && output.shape[0] == summary.slots());
    assert!(has_slots, "a summary's own axis is not whole");
    match summary {
        Summary::Top { .. } | Summary::Variance { .. } => {}
        Summary::GroupSums { .. } => {
            let is_encoded = matches!(task.encodings.get(task.inputs.len() - 1), Some(Some(_)));
            let groups = &task.inputs[task.inputs.len() - 1].layout;
            assert!(groups.dtype == DType::I64 && !is_encoded, "groups must be 64-bit integers");
        }
        Summary::Running { len, .. } => {
            let terms: usize = output.shape[kept_axes..].iter().product();
            let is_one_axis = matches!(numbering.steps[..], [] | [1]);
            assert!(is_one_axis && numbering.first <= len && terms <= len - numbering.first);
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
