//! Runs a program on one patch at a time, an instruction at a time.
//!
//! Every `unsafe fn` here asks for the same. The evaluator's nest must be
//! [valid](crate::nest#valid-nests), and its program checked. Blocks must be of its patches, and this
//! thread alone may use their part of the output. Each [`Rows`] must be an operand's part of the
//! present patch or one of the evaluator's slots, and hold elements of the type that it is used as.

use einstream_tensor::{DType, Dims, Instruction, Op, Reduction};
use smallvec::SmallVec;

use super::access::Access;
use super::casts::cast_function;
use super::few::FEW_LANES;
use super::patch::{MAX_ROWS_IN_SUBTOTAL, Patch, Patches};
use super::rows::{Direction, RowArguments, RowFunction, RowOp, Rows, Summand, row_function};
use super::slots::{Slots, Treatment};
use super::squares::Tallies;
use super::{POINTS_PER_TURN, Sweep};
use crate::address::Address;
use crate::context::{Context, Progress};
use crate::group::Block;
use crate::isa::Kernels;
use crate::nest::Nest;
use crate::offsets::Walk;

/// The fewest patches that are summed into one subtotal, unless they have very many rows. Fewer would spend more time on joining.
const MIN_PATCHES_PER_SUBTOTAL: usize = 32;

/// The extents of a patch.
struct PatchShape {
    lanes: Dims<usize>,
    rows: Dims<usize>,
}

/// One thread's state in a sweep.
pub struct Evaluator<'a> {
    pub progress: Progress<'a>,
    nest: &'a Nest<'a>,
    sweep: &'a Sweep<'a>,
    patches: &'a Patches,
    kernels: &'a Kernels,
    slots: &'a Slots,
    /// The first slot. Each has room for `patches.value_len` elements of the widest type.
    memory: Address,
    slot_bytes: usize,
    /// By operand.
    accesses: Vec<Access>,
    /// The shape for which `accesses` are set.
    shape: Option<PatchShape>,
    /// The number of lanes in the present patch.
    lanes: usize,
    /// The number of its rows.
    rows: usize,
    /// By instruction: where its value on the present patch is.
    values: SmallVec<[Rows; 8]>,
    tallies: Tallies<'a>,
}

impl<'a> Evaluator<'a> {
    /// An evaluator whose slots are in the workspace of `context`.
    pub fn new(
        nest: &'a Nest<'a>,
        sweep: &'a Sweep<'a>,
        patches: &'a Patches,
        slots: &'a Slots,
        mut context: Context<'a>,
    ) -> Self {
        let slot_bytes = slots.bytes_each(patches.value_len);
        Self {
            progress: context.progress,
            nest,
            sweep,
            patches,
            kernels: context.kernels,
            slots,
            memory: context.take(slots.count * slot_bytes),
            slot_bytes,
            accesses: nest.operands.iter().map(|_| Access::default()).collect(),
            shape: None,
            lanes: 0,
            rows: 0,
            values: SmallVec::new(),
            tallies: Tallies::new(nest, context.kernels),
        }
    }

    /// Computes one patch of a sweep that reduces nothing.
    ///
    /// # Safety
    /// See the top of the file.
    pub unsafe fn map(&mut self, patch: Patch<'_>) {
        self.set_shape(patch);
        let output = self.nest.output_position();
        let to = self.address(output, patch);
        // The last instruction writes straight into the output, if nothing is left to do after it.
        let overwrites =
            !self.sweep.accumulate && self.nest.output().dtype == self.sweep.program.dtype();
        let destination = self.accesses[output].in_place(to).filter(|_| overwrites);
        let last = self.sweep.program.instructions.len() - 1;
        self.values.clear();
        // SAFETY: passed on to the caller.
        unsafe {
            for at in 0..=last {
                let value = self.evaluate(at, patch, destination.filter(|_| at == last));
                self.values.push(value);
            }
            let mut result = self.values[last];
            if destination.is_none_or(|destination| destination.address != result.address) {
                result = self.store(result, to);
            }
            self.tallies.add(output, result, self.rows, self.lanes);
            self.tallies.add_deferred(self.rows, self.lanes);
        }
    }

    /// The program's values on one patch, with every lane present. They last until the next patch.
    ///
    /// # Safety
    /// See the top of the file.
    pub unsafe fn values_on(&mut self, patch: Patch<'_>) -> Rows {
        self.set_shape(patch);
        self.values.clear();
        let program = self.sweep.program;
        // SAFETY: passed on to the caller.
        unsafe {
            for at in 0..program.instructions.len() {
                let value = self.evaluate(at, patch, None);
                self.values.push(value);
            }
            self.spread(self.values[self.values.len() - 1], program.dtype())
        }
    }

    /// Computes one block of the output of a reduction. Returns whether to go on.
    ///
    /// # Safety
    /// See the top of the file.
    pub unsafe fn reduce_block(&mut self, block: &Block, direction: Direction) -> bool {
        let reduced = self.patches.reduced(direction);
        let patch_count = reduced.blocks();
        let totals = Rows::new(self.slot(Slots::TOTALS), 0);
        let subtotals = Rows::new(self.slot(Slots::SUBTOTALS), 0);
        let join = RowOp::Binary(self.sweep.reduction.binary());
        // Summing in two levels keeps the rounding of long sums near that of short ones.
        let mut patches_per_subtotal = patch_count.isqrt().max(MIN_PATCHES_PER_SUBTOTAL);
        if direction == Direction::Down {
            let most = (MAX_ROWS_IN_SUBTOTAL / reduced.block_len()).max(1);
            patches_per_subtotal = patches_per_subtotal.min(most);
        }
        // Those that are done, but not reported yet.
        let mut points = 0;
        // SAFETY: passed on to the caller. A block of the output is no longer than a slot.
        unsafe {
            for first in (0..patch_count).step_by(patches_per_subtotal) {
                let into = if first == 0 { totals } else { subtotals };
                self.clear(into, block.len());
                for index in first..patch_count.min(first + patches_per_subtotal) {
                    let terms = &reduced.block(index);
                    let patch = match direction {
                        Direction::Down => Patch { lanes: block, rows: terms },
                        Direction::Across => Patch { lanes: terms, rows: block },
                    };
                    self.reduce_patch(patch, direction, into);
                    points += block.len() * terms.len();
                }
                if first > 0 {
                    self.update_totals(join, totals, subtotals, block.len());
                }
                // All threads report to one counter, so they do it seldom.
                let is_due =
                    points >= POINTS_PER_TURN || first + patches_per_subtotal >= patch_count;
                if is_due && !self.progress.advance(std::mem::take(&mut points)) {
                    return false;
                }
            }
            self.store_totals(totals, block, direction);
        }
        true
    }

    /// Joins the terms of one patch into the partial results in `totals`.
    ///
    /// # Safety
    /// See the top of the file.
    unsafe fn reduce_patch(&mut self, patch: Patch<'_>, direction: Direction, totals: Rows) {
        self.set_shape(patch);
        self.values.clear();
        for (at, &treatment) in self.slots.treatments.iter().enumerate() {
            // An instruction that is not evaluated has no readers, and `totals` only holds its place.
            let mut value = totals;
            // SAFETY: passed on to the caller.
            unsafe {
                match treatment {
                    Treatment::Value => value = self.evaluate(at, patch, None),
                    Treatment::Term => {
                        value = self.evaluate(at, patch, None);
                        self.join_terms(Summand::Value, direction, totals, value, None);
                    }
                    Treatment::SquareTerm { argument } => {
                        self.join_terms(
                            Summand::Square,
                            direction,
                            totals,
                            self.values[argument],
                            None,
                        );
                    }
                    Treatment::ProductTerm { left, right } => {
                        let mut a = self.values[left];
                        let mut b = self.values[right];
                        // The loops take a splat, or one row for all, as their second argument.
                        if a.is_splat || (a.pitch == 0 && !b.is_splat) {
                            std::mem::swap(&mut a, &mut b);
                        }
                        self.join_terms(Summand::Product, direction, totals, a, Some(b));
                    }
                    Treatment::WidenedTerm { argument } => {
                        let terms = self.spread(self.values[argument], DType::F32);
                        let op = RowOp::WideningSum(Summand::Value, direction);
                        self.apply(op, DType::F32, totals, terms, terms);
                    }
                    Treatment::Addition => {}
                }
            }
            self.values.push(value);
        }
        // SAFETY: what was deferred is of this patch.
        unsafe { self.tallies.add_deferred(self.rows, self.lanes) };
    }

    /// Joins into `totals` the terms that `summand` makes of `a` and `b`.
    ///
    /// # Safety
    /// See the top of the file.
    unsafe fn join_terms(
        &mut self,
        summand: Summand,
        direction: Direction,
        totals: Rows,
        a: Rows,
        b: Option<Rows>,
    ) {
        let dtype = if self.slots.widens_in_sum { DType::F32 } else { self.sweep.program.dtype() };
        let op = match self.sweep.reduction {
            Reduction::Sum if self.slots.widens_in_sum => RowOp::WideningSum(summand, direction),
            Reduction::Sum if FEW_LANES.contains(&self.lanes) => {
                RowOp::SumOfFew(summand, direction)
            }
            Reduction::Sum => RowOp::Sum(summand, direction),
            reduction => RowOp::Reduce(reduction, direction),
        };
        // SAFETY: passed on to the caller.
        unsafe {
            let a = self.spread(a, dtype);
            let b = b.unwrap_or(a);
            let can_gauge = matches!(op, RowOp::Sum(..) | RowOp::WideningSum(..))
                && !matches!(summand, Summand::Square)
                && self.sweep.program.dtype() == DType::F64;
            if can_gauge && let Some(operand) = self.tallies.take_deferred(a, dtype) {
                let is_product = matches!(summand, Summand::Product);
                let function =
                    row_function(self.kernels, RowOp::GaugedSum { is_product, direction }, dtype);
                let mut squares = [0f64];
                let plain = RowArguments::new(totals, a, b, self.rows, self.lanes);
                function(&RowArguments { squares: Address::of_mut(&mut squares), ..plain });
                self.tallies.add_squares(operand, squares[0]);
            } else {
                self.apply(op, dtype, totals, a, b);
            }
        }
    }

    /// The value of the instruction `at`. It may be written to `destination`, but need not be.
    ///
    /// # Safety
    /// See the top of the file. The values of all earlier instructions must be in `self.values`.
    unsafe fn evaluate(&mut self, at: usize, patch: Patch<'_>, destination: Option<Rows>) -> Rows {
        let instructions = &self.sweep.program.instructions;
        let Instruction { op, dtype } = instructions[at];
        // SAFETY: passed on to the caller. A slot holds at least one element of any type.
        unsafe {
            match op {
                Op::Input(input) => {
                    let stored = self.nest.operands[input].dtype;
                    let dtype = if self.slots.widens_in_sum { stored } else { dtype };
                    if self.accesses[input].repeats_one_row() && destination.is_none() {
                        return self.load_one_row(at, dtype, input, patch);
                    }
                    if stored == dtype {
                        return self.load(input, patch, self.place(at, false, destination));
                    }
                    let value = self.load(input, patch, self.dense(Slots::SPARE, stored, false));
                    self.cast(value, stored, dtype, self.place(at, value.is_splat, destination))
                }
                Op::Constant(value) => {
                    let address = self.slot(self.slots.of[at]);
                    value.write(dtype, std::slice::from_raw_parts_mut(address.0, dtype.size()));
                    Rows::constant(address)
                }
                Op::Cast(argument, through) => {
                    let mut value = self.values[argument];
                    let mut from = instructions[argument].dtype;
                    if through != dtype {
                        let narrow = self.dense(Slots::SPARE, through, value.is_splat);
                        value = self.cast(value, from, through, narrow);
                        from = through;
                    }
                    self.cast(value, from, dtype, self.place(at, value.is_splat, destination))
                }
                Op::Unary(function, argument) => {
                    let value = self.values[argument];
                    let out = self.place(at, value.is_splat, destination);
                    self.apply(
                        RowOp::Unary(function),
                        instructions[argument].dtype,
                        out,
                        value,
                        value,
                    )
                }
                Op::Binary(function, left, right) => {
                    let a = self.values[left];
                    let b = self.values[right];
                    let out = self.place(at, a.is_splat && b.is_splat, destination);
                    self.apply(RowOp::Binary(function), instructions[left].dtype, out, a, b)
                }
                Op::Ternary(function, arguments) => {
                    let [a, b, c] = arguments.map(|argument| self.values[argument]);
                    let out = self.place(at, a.is_splat && b.is_splat && c.is_splat, destination);
                    let lanes = if out.is_splat { 1 } else { self.lanes };
                    let function = row_function(self.kernels, RowOp::Ternary(function), dtype);
                    function(&RowArguments { c, ..RowArguments::new(out, a, b, self.rows, lanes) });
                    out
                }
            }
        }
    }

    /// The value, as `dtype`, of the instruction `at`, which reads an input whose rows are all the same, such as the
    /// vector in a matrix-vector product. Only one row is copied and converted.
    ///
    /// # Safety
    /// See the top of the file.
    unsafe fn load_one_row(
        &mut self,
        at: usize,
        dtype: DType,
        input: usize,
        patch: Patch<'_>,
    ) -> Rows {
        let stored = self.nest.operands[input].dtype;
        let value = Rows::new(self.slot(self.slots.of[at]), 0);
        let copy = if stored == dtype { value } else { Rows::new(self.slot(Slots::SPARE), 0) };
        // SAFETY: passed on to the caller. A row is no longer than a slot.
        unsafe {
            let row = self.load(input, patch, copy);
            if stored == dtype {
                return row;
            }
            let cast = cast_function(self.kernels, stored, dtype);
            cast(&RowArguments::new(value, row, row, 1, self.lanes));
        }
        value
    }

    /// An input's part of `patch`: where it lies if it is laid out as rows, and else copied to `copy`.
    ///
    /// # Safety
    /// See the top of the file.
    unsafe fn load(&mut self, input: usize, patch: Patch<'_>, copy: Rows) -> Rows {
        let from = self.address(input, patch);
        let in_place = self.accesses[input].in_place(from);
        let rows = in_place.unwrap_or(copy);
        let operand = &self.nest.operands[input];
        let access = &mut self.accesses[input];
        // SAFETY: passed on to the caller.
        unsafe {
            match self.nest.decoder(operand) {
                Some(decoder) => access.decode(operand, decoder, from, copy),
                None if in_place.is_none() => access.gather(self.kernels, from, copy),
                None => {}
            }
            // A copy will not last, but a sum may yet measure what lies in place as it goes.
            if in_place.is_some() {
                self.tallies.defer(input, rows);
            } else {
                self.tallies.add(input, rows, self.rows, self.lanes);
            }
        }
        rows
    }

    /// Writes `value` to the output's part of the patch, at `to`, or joins it with what is there.
    /// Returns rows that hold what the output now does.
    ///
    /// # Safety
    /// See the top of the file.
    unsafe fn store(&mut self, mut value: Rows, to: Address) -> Rows {
        let dtype = self.sweep.program.dtype();
        let stored = self.nest.output().dtype;
        let output = self.nest.output_position();
        let in_place = self.accesses[output].in_place(to);
        let out = in_place.unwrap_or(self.dense(Slots::OUTPUT, stored, false));
        // SAFETY: passed on to the caller.
        unsafe {
            if self.sweep.accumulate {
                if in_place.is_none() {
                    self.accesses[output].gather(self.kernels, to, out);
                }
                let join = RowOp::Binary(self.sweep.reduction.binary());
                value = self.apply(join, dtype, out, out, value);
            } else if stored != dtype {
                value = self.cast(self.spread(value, dtype), dtype, stored, out);
            } else if in_place.is_some() || value.is_splat {
                value = self.apply(RowOp::Copy, dtype, out, value, out);
            }
            if in_place.is_none() {
                self.accesses[output].scatter(value, to);
            }
        }
        value
    }

    /// Writes the complete results in `totals` to `block` of the output.
    ///
    /// # Safety
    /// See the top of the file.
    unsafe fn store_totals(&mut self, totals: Rows, block: &Block, direction: Direction) {
        let output = self.nest.output();
        let kept = self.patches.kept(direction);
        // Whichever way the reduction ran, the totals are a patch of one row.
        self.lanes = block.len();
        self.rows = 1;
        self.shape = None;
        let lanes = kept.walk(&block.extents, output);
        self.accesses[self.nest.output_position()].set(output, lanes, Walk::default());
        // SAFETY: passed on to the caller.
        unsafe { self.store(totals, output.address.offset(kept.offset(block, output))) };
    }

    /// Sets the first `len` of `totals` to the reduction's identity.
    ///
    /// # Safety
    /// `totals` must be a slot, of at least `len` elements.
    unsafe fn clear(&self, totals: Rows, len: usize) {
        // Room for an element of the widest type.
        let mut identity = [0u8; 16];
        self.sweep.identity().write(self.sweep.program.dtype(), &mut identity);
        // SAFETY: passed on to the caller.
        unsafe {
            self.update_totals(RowOp::Copy, totals, Rows::constant(Address::of(&identity)), len)
        };
    }

    /// Sets the first `len` of `totals` to `op(a, totals)`.
    ///
    /// # Safety
    /// `totals` must be a slot, and it and `a` must have a row of `len` elements of the program's type.
    unsafe fn update_totals(&self, op: RowOp, totals: Rows, a: Rows, len: usize) {
        let function = row_function(self.kernels, op, self.sweep.program.dtype());
        // SAFETY: passed on to the caller.
        unsafe { function(&RowArguments::new(totals, a, totals, 1, len)) }
    }

    /// `value` with every lane present: as it is, or spread out in the spare slot.
    ///
    /// # Safety
    /// See the top of the file.
    unsafe fn spread(&self, value: Rows, dtype: DType) -> Rows {
        if !value.is_splat {
            return value;
        }
        let out = self.dense(Slots::SPARE, dtype, false);
        // SAFETY: passed on to the caller.
        unsafe { self.apply(RowOp::Copy, dtype, out, value, out) }
    }

    /// Converts `value` into `out`, and returns that.
    ///
    /// # Safety
    /// See the top of the file. `value` may be a splat only if `out` is.
    unsafe fn cast(&self, value: Rows, from: DType, to: DType, out: Rows) -> Rows {
        // SAFETY: passed on to the caller.
        unsafe { self.call(cast_function(self.kernels, from, to), out, value, value) }
    }

    /// [`Self::call`] for the loop of `op` on arguments of `dtype`.
    ///
    /// # Safety
    /// See the top of the file.
    unsafe fn apply(&self, op: RowOp, dtype: DType, out: Rows, a: Rows, b: Rows) -> Rows {
        // SAFETY: passed on to the caller.
        unsafe { self.call(row_function(self.kernels, op, dtype), out, a, b) }
    }

    /// Computes `out` from `a` and `b`, and returns it. If it is a splat, so are they.
    ///
    /// # Safety
    /// See the top of the file.
    unsafe fn call(&self, function: RowFunction, out: Rows, mut a: Rows, mut b: Rows) -> Rows {
        let lanes = if out.is_splat { 1 } else { self.lanes };
        // The patches of a single loop are larger than the slots, which that loop must not need.
        let is_slot = (self.memory.0..self.slot(self.slots.count).0).contains(&out.address.0);
        assert!(!is_slot || out.pitch == 0 || self.rows * lanes <= self.patches.value_len);
        a.is_splat &= lanes > 1;
        b.is_splat &= lanes > 1;
        // SAFETY: passed on to the caller.
        unsafe { function(&RowArguments::new(out, a, b, self.rows, lanes)) };
        out
    }

    /// Makes `patch` the present one.
    fn set_shape(&mut self, patch: Patch<'_>) {
        let Patch { lanes, rows } = patch;
        self.lanes = lanes.len();
        self.rows = rows.len();
        if let Some(shape) = &self.shape
            && shape.lanes == lanes.extents
            && shape.rows == rows.extents
        {
            return;
        }
        self.shape = Some(PatchShape { lanes: lanes.extents.clone(), rows: rows.extents.clone() });
        for (operand, access) in self.nest.operands.iter().zip(&mut self.accesses) {
            let along_lanes = self.patches.lanes.walk(&lanes.extents, operand);
            let along_rows = self.patches.rows.walk(&rows.extents, operand);
            access.set(operand, along_lanes, along_rows);
        }
    }

    /// Where `patch` begins in the operand of this number.
    pub fn address(&self, operand: usize, patch: Patch<'_>) -> Address {
        let operand = &self.nest.operands[operand];
        let Patches { lanes, rows, .. } = self.patches;
        operand
            .address
            .offset(lanes.offset(patch.lanes, operand) + rows.offset(patch.rows, operand))
    }

    /// Where the instruction `at` writes its value: to `destination` if there is one and the value
    /// has all its lanes, and else to its slot.
    fn place(&self, at: usize, is_splat: bool, destination: Option<Rows>) -> Rows {
        match destination {
            Some(destination) if !is_splat => destination,
            _ => self.dense(self.slots.of[at], self.sweep.program.instructions[at].dtype, is_splat),
        }
    }

    /// A slot as the rows of the present patch, or as one element for each row if `is_splat`.
    fn dense(&self, slot: usize, dtype: DType, is_splat: bool) -> Rows {
        let pitch = dtype.size() * if is_splat { 1 } else { self.lanes };
        Rows { address: self.slot(slot), pitch: pitch as isize, is_splat, ahead: 0 }
    }

    /// The start of a slot.
    fn slot(&self, slot: usize) -> Address {
        self.memory.add(slot * self.slot_bytes)
    }
}
