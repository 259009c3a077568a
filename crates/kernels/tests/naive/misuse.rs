//! Tasks that safe code can build, and that would make a kernel leave its memory. Each must panic
//! first. What cannot even be built is shown in the crate's documentation.

use einstream_kernels::{InstructionSet, MIN_WORKSPACE_BYTES, Resources, Task, Team, run};
use einstream_tensor::{
    Arithmetic, Binary, DType, Instruction, Layout, Op, Operation, Program, Reduction, Role, View,
    ViewMut,
};

use crate::guarded::{Flush, Guarded};
use crate::products::plain_product;

const F64: DType = DType::F64;
const MATRIX_ROLES: [Role; 3] = [Role::Row, Role::Column, Role::Depth];

/// A layout whose strides count elements.
fn layout(shape: &[usize], strides: &[isize]) -> Layout {
    let strides = strides.iter().map(|stride| stride * F64.size() as isize).collect();
    Layout { dtype: F64, shape: shape.into(), strides, offset: 0 }
}

/// Runs `operation` on arrays that each have memory for 16 elements.
fn run_on(operation: &Operation, inputs: &[Layout], output: Layout) {
    let memory = || Guarded::filled(16 * F64.size(), 0, Flush::End);
    let input_bytes = memory();
    let view = |layout: &Layout| View { bytes: &input_bytes, layout: layout.clone() };
    let inputs: Vec<_> = inputs.iter().map(view).collect();
    let output = ViewMut { bytes: &mut memory(), layout: output };
    let task = Task::whole(&inputs, output);
    let workspace = &mut vec![0; MIN_WORKSPACE_BYTES];
    let resources =
        Resources { team: &mut Team::default(), threads: 1, workspace, watch: &|_| true };
    run(InstructionSet::available()[0], operation, task, resources);
}

fn sweep(program: Program) -> Operation {
    Operation::Sweep { program, reduction: Reduction::Sum }
}

#[test]
#[should_panic(expected = "leaves its memory")]
fn an_input_that_is_too_long() {
    run_on(&sweep(Program::input(0, F64)), &[layout(&[9], &[2])], layout(&[9], &[1]));
}

#[test]
#[should_panic(expected = "leaves its memory")]
fn an_output_that_is_too_long_for_an_empty_sum() {
    run_on(&sweep(Program::input(0, F64)), &[layout(&[17, 0], &[0, 1])], layout(&[17, 0], &[1, 0]));
}

#[test]
#[should_panic(expected = "overlaps itself")]
fn an_output_that_overlaps_itself() {
    run_on(&sweep(Program::input(0, F64)), &[layout(&[3, 3], &[3, 1])], layout(&[3, 3], &[1, 1]));
}

#[test]
#[should_panic(expected = "an input that is not there")]
fn a_program_that_reads_the_output_as_an_input() {
    run_on(&sweep(Program::input(1, F64)), &[layout(&[4], &[1])], layout(&[4], &[1]));
}

#[test]
#[should_panic(expected = "another type")]
fn a_program_that_reads_narrow_values_as_wide_ones() {
    let mut program = Program::input(0, DType::F32);
    program
        .instructions
        .push(Instruction { op: Op::Binary(Binary::Add, 0, 0), dtype: DType::C128 });
    run_on(&sweep(program), &[layout(&[4], &[1])], layout(&[4], &[1]));
}

#[test]
#[should_panic(expected = "does not fit its strides")]
fn a_row_along_which_the_right_factor_moves() {
    let shape = &[2, 2, 2];
    let inputs = [layout(shape, &[2, 0, 1]), layout(shape, &[4, 1, 2])];
    run_on(
        &plain_product(F64, &MATRIX_ROLES, Arithmetic::Plain),
        &inputs,
        layout(shape, &[2, 1, 0]),
    );
}

#[test]
#[should_panic(expected = "leaves its memory")]
fn an_addend_that_is_too_long_for_an_empty_sum() {
    let shape = &[4, 4, 0];
    let inputs = [layout(shape, &[1, 0, 4]), layout(shape, &[0, 1, 4]), layout(shape, &[8, 1, 0])];
    let operation = Operation::Product {
        left: Program::input(0, F64),
        right: Program::input(1, F64),
        finish: Some(Program::input(2, F64)),
        roles: MATRIX_ROLES[..].into(),
        arithmetic: Arithmetic::Plain,
    };
    run_on(&operation, &inputs, layout(shape, &[4, 1, 0]));
}
