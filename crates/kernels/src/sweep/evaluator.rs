//! Runs a program on one patch at a time, an instruction at a time.

use einstream_tensor::{DType, Dims, Instruction, Op, Program};
use smallvec::SmallVec;

use super::Sweep;
use super::access::Access;
use super::patch::Patches;
use super::rows::{Direction, RowArguments, RowFunction, RowOp, Rows, cast_function, row_function};
use super::slots::{Role, Slots};
use crate::address::Address;
use crate::crew::Crew;
use crate::group::Block;
use crate::isa::Kernels;
use crate::nest::Nest;
use crate::table::Walk;

/// One thread's state in a sweep.
///
/// Every `Rows` here is a patch of a checked operand or a slot of this thread's workspace, and
/// slots hold `value_len` elements of the widest type. That is what each `unsafe` block relies on.
pub struct Evaluator<'a> {
    nest: &'a Nest,
    sweep: &'a Sweep<'a>,
    patches: &'a Patches,
    kernels: &'a Kernels,
    slots: &'a Slots,
    memory: Address,
    slot_bytes: usize,
    /// By operand.
    accesses: Vec<Access>,
    /// The extents of the lanes and rows for which `accesses` are set.
    shape: Option<(Dims<usize>, Dims<usize>)>,
    lanes: usize,
    rows: usize,
    values: SmallVec<[Rows; 8]>,
}

impl<'a> Evaluator<'a> {
    pub fn new(
        nest: &'a Nest,
        sweep: &'a Sweep<'a>,
        patches: &'a Patches,
        slots: &'a Slots,
        mut crew: Crew<'a>,
    ) -> Self {
        let slot_bytes = slots.bytes_each(patches.value_len);
        Self {
            nest,
            sweep,
            patches,
            kernels: crew.kernels,
            slots,
            memory: crew.take(slots.count * slot_bytes),
            slot_bytes,
            accesses: nest.operands.iter().map(|_| Access::default()).collect(),
            shape: None,
            lanes: 0,
            rows: 0,
            values: SmallVec::new(),
        }
    }

    /// The start of a slot.
    pub fn slot(&self, slot: usize) -> Address {
        self.memory.add(slot * self.slot_bytes)
    }

    /// A slot as the rows of a patch, or as one element per row if `is_splat`.
    fn dense(&self, slot: usize, dtype: DType, is_splat: bool) -> Rows {
        let pitch = dtype.size() * if is_splat { 1 } else { self.lanes };
        Rows { address: self.slot(slot), pitch: pitch as isize, is_splat, ahead: 0 }
    }

    /// Computes `out` from `a` and `b`. If it is a splat, so are they.
    fn call(&self, function: RowFunction, out: Rows, mut a: Rows, mut b: Rows) -> Rows {
        let lanes = if out.is_splat { 1 } else { self.lanes };
        let is_slot = (self.memory.0..self.slot(self.slots.count).0).contains(&out.address.0);
        assert!(!is_slot || out.pitch == 0 || self.rows * lanes <= self.patches.value_len);
        (a.is_splat, b.is_splat) = (a.is_splat && lanes > 1, b.is_splat && lanes > 1);
        // SAFETY: see the type's comment.
        unsafe { function(&RowArguments { out, a, b, rows: self.rows, lanes }) };
        out
    }

    fn apply(&self, op: RowOp, dtype: DType, out: Rows, a: Rows, b: Rows) -> Rows {
        self.call(row_function(self.kernels, op, dtype), out, a, b)
    }

    /// `value` with every lane present: as it is, or spread out in `slot`.
    fn spread(&self, value: Rows, dtype: DType, slot: usize) -> Rows {
        if !value.is_splat {
            return value;
        }
        let out = self.dense(slot, dtype, false);
        self.apply(RowOp::Copy, dtype, out, value, out)
    }

    fn set_shape(&mut self, lanes: &Block, rows: &Block) {
        (self.lanes, self.rows) = (lanes.len(), rows.len());
        if self
            .shape
            .as_ref()
            .is_some_and(|shape| shape.0 == lanes.extents && shape.1 == rows.extents)
        {
            return;
        }
        self.shape = Some((lanes.extents.clone(), rows.extents.clone()));
        for (operand, access) in self.nest.operands.iter().zip(&mut self.accesses) {
            let across = self.patches.lanes.walk(&lanes.extents, operand);
            access.set(operand, across, self.patches.rows.walk(&rows.extents, operand));
        }
    }

    fn address(&self, operand: usize, lanes: &Block, rows: &Block) -> Address {
        let operand = &self.nest.operands[operand];
        operand.address.offset(
            self.patches.lanes.offset(lanes, operand) + self.patches.rows.offset(rows, operand),
        )
    }

    /// The value of the instruction `at`, which may be written to `target`.
    fn evaluate(&mut self, at: usize, lanes: &Block, rows: &Block, target: Option<Rows>) -> Rows {
        let program: &Program = self.sweep.program;
        let Instruction { op, dtype } = program.instructions[at];
        let place = |this: &Self, is_splat: bool| {
            target.filter(|_| !is_splat).unwrap_or(this.dense(self.slots.of[at], dtype, is_splat))
        };
        let type_of = |argument: usize| program.instructions[argument].dtype;
        match op {
            Op::Input(input) => {
                let (from, stored) =
                    (self.address(input, lanes, rows), self.nest.operands[input].dtype);
                let value = self.accesses[input].in_place(from).unwrap_or_else(|| {
                    let to = if stored == dtype {
                        place(self, false)
                    } else {
                        self.dense(Slots::SPARE, stored, false)
                    };
                    // SAFETY: see the type's comment.
                    unsafe {
                        self.accesses[input].gather(
                            self.kernels,
                            &self.nest.operands[input],
                            from,
                            to,
                        )
                    };
                    to
                });
                if stored == dtype {
                    value
                } else {
                    self.call(
                        cast_function(stored, dtype),
                        place(self, value.is_splat),
                        value,
                        value,
                    )
                }
            }
            Op::Constant(value) => {
                let address = self.slot(self.slots.of[at]);
                // SAFETY: a slot holds at least one element.
                value.write(dtype, unsafe {
                    std::slice::from_raw_parts_mut(address.0, dtype.size())
                });
                Rows { address, pitch: 0, is_splat: true, ahead: 0 }
            }
            Op::Cast(argument, through) => {
                let (mut value, mut from) = (self.values[argument], type_of(argument));
                if through != dtype {
                    let narrow = self.dense(Slots::SPARE, through, value.is_splat);
                    (value, from) =
                        (self.call(cast_function(from, through), narrow, value, value), through);
                }
                self.call(cast_function(from, dtype), place(self, value.is_splat), value, value)
            }
            Op::Unary(function, argument) => {
                let value = self.values[argument];
                self.apply(
                    RowOp::Unary(function),
                    type_of(argument),
                    place(self, value.is_splat),
                    value,
                    value,
                )
            }
            Op::Binary(function, a, b) => {
                let (a, b) = (self.values[a], self.values[b]);
                self.apply(
                    RowOp::Binary(function),
                    dtype,
                    place(self, a.is_splat && b.is_splat),
                    a,
                    b,
                )
            }
        }
    }

    /// Computes one patch of a sweep that reduces nothing.
    pub fn map(&mut self, lanes: &Block, rows: &Block) {
        self.set_shape(lanes, rows);
        let (output, count) = (self.nest.operands.len() - 1, self.sweep.program.instructions.len());
        let to = self.address(output, lanes, rows);
        let overwrites =
            !self.sweep.accumulate && self.nest.output().dtype == self.sweep.program.dtype();
        let target = self.accesses[output].in_place(to).filter(|_| overwrites);
        self.values.clear();
        for at in 0..count {
            let value = self.evaluate(at, lanes, rows, target.filter(|_| at + 1 == count));
            self.values.push(value);
        }
        let value = self.values[count - 1];
        if target.is_none_or(|target| target.address != value.address) {
            self.store(value, to);
        }
    }

    /// Joins the terms of one patch into the partial results at `totals`.
    pub fn reduce(&mut self, lanes: &Block, rows: &Block, direction: Direction, totals: Address) {
        self.set_shape(lanes, rows);
        let (dtype, totals) = (self.sweep.program.dtype(), Rows::new(totals, 0));
        self.values.clear();
        for (at, &role) in self.slots.roles.iter().enumerate() {
            let mut value = totals;
            if matches!(role, Role::Value | Role::Term) {
                value = self.evaluate(at, lanes, rows, None);
            }
            self.values.push(value);
            match (role, self.sweep.program.instructions[at].op) {
                (Role::ProductTerm, Op::Binary(_, a, b)) => {
                    // The loops take a splat, or one row for all, as their second argument.
                    let (a, b) = (self.values[a], self.values[b]);
                    let (a, b) =
                        if a.is_splat || (a.pitch == 0 && !b.is_splat) { (b, a) } else { (a, b) };
                    self.apply(
                        RowOp::SumProducts(direction),
                        dtype,
                        totals,
                        self.spread(a, dtype, Slots::SPARE),
                        b,
                    );
                }
                (Role::Term, _) => {
                    let value = self.spread(value, dtype, Slots::SPARE);
                    self.apply(
                        RowOp::Reduce(self.sweep.reduction, direction),
                        dtype,
                        totals,
                        value,
                        value,
                    );
                }
                _ => {}
            }
        }
    }

    /// Sets `len` partial results at `totals` to the reduction's identity.
    pub fn clear(&self, totals: Address, len: usize) {
        let dtype = self.sweep.program.dtype();
        let mut identity = [0u8; 16];
        self.sweep.identity().write(dtype, &mut identity);
        let a =
            Rows { address: Address(identity.as_mut_ptr()), pitch: 0, is_splat: true, ahead: 0 };
        self.on_totals(RowOp::Copy, totals, a, len);
    }

    /// Joins `len` partial results at `from` into those at `totals`.
    pub fn join(&self, totals: Address, from: Address, len: usize) {
        self.on_totals(
            RowOp::Binary(self.sweep.reduction.binary()),
            totals,
            Rows::new(from, 0),
            len,
        );
    }

    fn on_totals(&self, op: RowOp, totals: Address, a: Rows, lanes: usize) {
        let (out, function) =
            (Rows::new(totals, 0), row_function(self.kernels, op, self.sweep.program.dtype()));
        // SAFETY: see the type's comment.
        unsafe { function(&RowArguments { out, a, b: out, rows: 1, lanes }) }
    }

    /// Writes complete results at `totals` to the output's block at `to`, which `walk` describes.
    pub fn store_totals(&mut self, totals: Address, walk: Walk, to: Address) {
        (self.lanes, self.rows, self.shape) = (walk.len(), 1, None);
        let output = self.nest.operands.len() - 1;
        self.accesses[output].set(self.nest.output(), walk, Walk::default());
        self.store(Rows::new(totals, 0), to);
    }

    /// Writes `value` to the output's patch at `to`, or joins it with what is there.
    fn store(&mut self, mut value: Rows, to: Address) {
        let (dtype, stored) = (self.sweep.program.dtype(), self.nest.output().dtype);
        let output = self.nest.operands.len() - 1;
        let in_place = self.accesses[output].in_place(to);
        let out = in_place.unwrap_or(self.dense(Slots::OUTPUT, stored, false));
        if self.sweep.accumulate {
            if in_place.is_none() {
                // SAFETY: see the type's comment.
                unsafe { self.accesses[output].gather(self.kernels, self.nest.output(), to, out) };
            }
            value =
                self.apply(RowOp::Binary(self.sweep.reduction.binary()), dtype, out, out, value);
        } else if stored != dtype {
            value = self.spread(value, dtype, Slots::SPARE);
            value = self.call(cast_function(dtype, stored), out, value, value);
        } else if in_place.is_some() || value.is_splat {
            value = self.apply(RowOp::Copy, dtype, out, value, out);
        }
        if in_place.is_none() {
            // SAFETY: see the type's comment; each patch of the output goes to one thread.
            unsafe { self.accesses[output].scatter(value, to) };
        }
    }
}
