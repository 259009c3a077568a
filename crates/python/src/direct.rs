//! Einsums of plain numpy arrays that need no plan, at the least cost per call. Each function gives `None`
//! for what it leaves to a job.

use std::ops::ControlFlow;
use std::sync::Arc;

use einstream_engine::direct::{Chain, Direct, PairLabels, Work, chain_for, pair_labels};
use einstream_plan::Interrupt;
use einstream_tensor::{DType, Dims, Layout, Order, View};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList, PyString, PyTuple};
use smallvec::SmallVec;

use crate::array::{self, Borrowed, native_dtype};
use crate::error::Result;
use crate::logging::relayed;
use crate::progress::Pulse;

/// With more operands than this, finding an order may be slow enough to want Ctrl-C and other threads.
pub const MAX_QUICK_OPERANDS: usize = 7;

/// `einsum_many` looks at so many items, computes them, and then heeds Ctrl-C. What it has noted of them
/// meanwhile stays in the cache.
const ITEMS_PER_ROUND: usize = 256;

/// An array, or `None` for work that is left to a job.
type Outcome<'py> = Result<Option<Bound<'py, PyAny>>>;

/// What a call sets in place of the configuration.
#[derive(Clone, Copy, Default)]
struct Limits {
    memory: Option<usize>,
    threads: Option<usize>,
}

fn items_of<'py>(tuple: &Bound<'py, PyTuple>) -> SmallVec<[Bound<'py, PyAny>; 4]> {
    tuple.iter().collect()
}

/// Plain arrays of one type of float.
struct Operands<'a> {
    views: SmallVec<[View<'a>; 2]>,
    /// The order that numpy would give their result: column-major if they all are, and are not all row-major too.
    order: Order,
}

impl<'a> Operands<'a> {
    fn of(items: &'a [Bound<'_, PyAny>], keeps_order: bool) -> Option<Self> {
        let mut views = SmallVec::<[View<'a>; 2]>::with_capacity(items.len());
        let mut are_column_major = keeps_order;
        let mut are_row_major = true;
        for item in items {
            // A subclass may have a mask.
            let array = item.cast_exact::<PyUntypedArray>().ok()?;
            let dtype = native_dtype(array).filter(|&dtype| Direct::has_kernels_for(dtype))?;
            if views.first().is_some_and(|first| first.layout.dtype != dtype) {
                return None;
            }
            are_column_major &= array.is_fortran_contiguous();
            are_row_major &= array.is_c_contiguous();
            views.push(array::view(array, dtype)?);
        }
        let is_column_major = are_column_major && !are_row_major;
        Some(Self {
            views,
            order: if is_column_major { Order::ColumnMajor } else { Order::RowMajor },
        })
    }

    fn pair(&self, labels: &PairLabels) -> Option<Work<'a>> {
        let [left, right] = &self.views[..] else { return None };
        Some(Work::pair(labels.loops([&left.layout, &right.layout], self.order)?, [left, right]))
    }

    fn pair_by(&self, expression: &str) -> Option<Work<'a>> {
        let [left, right] = &self.views[..] else { return None };
        self.pair(&*pair_labels(expression, [&left.layout.shape, &right.layout.shape])?)
    }

    fn through<'s>(&'s self, chain: &'s Chain) -> Option<Work<'s>> {
        chain.takes(&self.views).then(|| Work::Chain(chain, &self.views))
    }

    fn chain_by(
        &self,
        py: Python<'_>,
        expression: &str,
        path: Option<&[Vec<usize>]>,
    ) -> Result<Option<Arc<Chain>>> {
        let views = &self.views[..];
        if views.len() <= MAX_QUICK_OPERANDS {
            return Ok(chain_for(expression, views, path, self.order, &Interrupt::default()));
        }
        let pulse = Pulse::default();
        let interrupt = Interrupt::new(pulse.interrupt());
        pulse
            .check(py, Ok(py.detach(|| chain_for(expression, views, path, self.order, &interrupt))))
    }
}

/// Computes `work`, if there is any and it is small enough, into a new array.
fn run<'py>(py: Python<'py>, work: Option<Work<'_>>, order: Order, limits: Limits) -> Outcome<'py> {
    let Some(work) = work else { return Ok(None) };
    relayed(py, || {
        let Some(mut direct) = Direct::new(limits.memory, limits.threads)? else { return Ok(None) };
        if !direct.admits(&work) {
            return Ok(None);
        }
        let (result, mut memory) = array::new_floats(py, work.dtype(), work.shape(), order)?;
        let output = memory.bytes_mut();
        // Getting the interpreter's lock back can take longer than the work does.
        let is_done = if work.is_instant() {
            direct.run(&work, output, &|_| ControlFlow::Continue(()))?
        } else {
            let pulse = Pulse::default();
            let progress = pulse.callback(None);
            pulse.finish(py, py.detach(|| direct.run(&work, output, &progress)))?
        };
        Ok(is_done.then_some(result))
    })
}

/// The einsum of `arguments`, which are text and then the operands. `path` is in numpy's notation.
#[pyfunction]
#[pyo3(signature = (arguments, keeps_order, path, memory=None, threads=None))]
pub fn direct_einsum<'py>(
    py: Python<'py>,
    arguments: &Bound<'py, PyTuple>,
    keeps_order: bool,
    path: Option<Vec<Vec<usize>>>,
    memory: Option<usize>,
    threads: Option<usize>,
) -> Outcome<'py> {
    let limits = Limits { memory, threads };
    let arguments = items_of(arguments);
    let [first, items @ ..] = &arguments[..] else { return Ok(None) };
    let Some(expression) = first.cast::<PyString>().ok().and_then(|text| text.to_cow().ok()) else {
        return Ok(None);
    };
    let Some(operands) = Operands::of(items, keeps_order).filter(|_| items.len() >= 2) else {
        return Ok(None);
    };
    if items.len() == 2 && path.is_none() {
        return run(py, operands.pair_by(&expression), operands.order, limits);
    }
    let chain = operands.chain_by(py, &expression, path.as_deref())?;
    run(py, chain.as_ref().and_then(|chain| operands.through(chain)), operands.order, limits)
}

/// The axes that an integer, a list or a tuple names in an array of `rank`.
fn axes_in(given: &Bound<'_, PyAny>, rank: usize) -> Option<Dims<usize>> {
    let axis = |item: &Bound<'_, PyAny>| {
        let number: isize = item.cast_exact::<PyInt>().ok()?.extract().ok()?;
        if number < 0 { rank.checked_add_signed(number) } else { Some(number as usize) }
    };
    if let Ok(tuple) = given.cast::<PyTuple>() {
        tuple.iter_borrowed().map(|item| axis(&item)).collect()
    } else if let Ok(list) = given.cast::<PyList>() {
        list.iter().map(|item| axis(&item)).collect()
    } else {
        Some(Dims::from_elem(axis(given)?, 1))
    }
}

/// The summed axes of each operand, from `numpy.tensordot`'s `axes`.
fn summed_axes(axes: &Bound<'_, PyAny>, ranks: [usize; 2]) -> Option<[Dims<usize>; 2]> {
    if let Ok(count) = axes.cast_exact::<PyInt>() {
        let count: usize = count.extract().ok()?;
        return Some([
            (ranks[0].checked_sub(count)?..ranks[0]).collect(),
            (0..count.min(ranks[1] + 1)).collect(),
        ]);
    }
    let is_pair = (axes.is_instance_of::<PyTuple>() || axes.is_instance_of::<PyList>())
        && axes.len().ok()? == 2;
    let of =
        |operand: usize| axes_in(&axes.get_item(operand).ok().filter(|_| is_pair)?, ranks[operand]);
    Some([of(0)?, of(1)?])
}

/// As `numpy.tensordot`.
#[pyfunction]
pub fn direct_tensordot<'py>(
    py: Python<'py>,
    left: Bound<'py, PyAny>,
    right: Bound<'py, PyAny>,
    axes: &Bound<'py, PyAny>,
) -> Outcome<'py> {
    let items = [left, right];
    let work = Operands::of(&items, false).and_then(|operands| {
        let ranks = [0, 1].map(|operand| operands.views[operand].layout.shape.len());
        let [left, right] = summed_axes(axes, ranks)?;
        operands.pair(&PairLabels::of_tensordot(ranks, [&left, &right])?)
    });
    run(py, work, Order::RowMajor, Limits::default())
}

/// The einsum of each tuple of operands in `items`, within `memory` and `threads`.
#[pyfunction]
pub fn direct_many<'py>(
    py: Python<'py>,
    expression: &str,
    items: Vec<Bound<'py, PyTuple>>,
    memory: Option<usize>,
    threads: Option<usize>,
) -> Result<Vec<Option<Bound<'py, PyAny>>>> {
    let mut results = vec![None; items.len()];
    relayed(py, || {
        let Some(mut direct) = Direct::new(memory, threads)? else { return Ok(()) };
        for (items, results) in
            items.chunks(ITEMS_PER_ROUND).zip(results.chunks_mut(ITEMS_PER_ROUND))
        {
            py.check_signals()?;
            run_round(py, expression, items, &mut direct, results)?;
        }
        Ok(())
    })?;
    Ok(results)
}

fn run_round<'py>(
    py: Python<'py>,
    expression: &str,
    items: &[Bound<'py, PyTuple>],
    direct: &mut Direct,
    results: &mut [Option<Bound<'py, PyAny>>],
) -> Result<()> {
    let items: Vec<_> = items.iter().map(items_of).collect();
    let mut found = Vec::with_capacity(items.len());
    for (place, item) in items.iter().enumerate() {
        let Some(operands) = Operands::of(item, true) else { continue };
        let chain = if item.len() > 2 { operands.chain_by(py, expression, None)? } else { None };
        found.push((place, operands, chain));
    }
    let mut admitted = Vec::with_capacity(found.len());
    let mut memories: Vec<(usize, Borrowed)> = Vec::with_capacity(found.len());
    for (place, operands, chain) in &found {
        let work = match chain {
            Some(chain) => operands.through(chain),
            None => operands.pair_by(expression),
        };
        let Some(work) = work.filter(|work| direct.admits(work)) else { continue };
        let (result, memory) = array::new_floats(py, work.dtype(), work.shape(), operands.order)?;
        results[*place] = Some(result);
        memories.push((*place, memory));
        admitted.push(work);
    }
    let outputs = memories.iter_mut().map(|(_, memory)| memory.bytes_mut());
    let mut runs: Vec<_> =
        admitted.into_iter().zip(outputs).map(|(work, output)| (work, output, false)).collect();
    let pulse = Pulse::default();
    let is_interrupted = pulse.interrupt();
    let progress =
        |_| if is_interrupted() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    pulse.check(py, py.detach(|| direct.run_all(&mut runs, &progress)))?;
    let flags: Vec<bool> = runs.into_iter().map(|(.., is_done)| is_done).collect();
    for ((place, _), _) in memories.iter().zip(flags).filter(|(_, is_done)| !is_done) {
        results[*place] = None;
    }
    Ok(())
}

/// The chain of a plan that is called on new operands.
#[pyclass(frozen, module = "einstream._native")]
pub struct Prepared {
    chain: Arc<Chain>,
}

#[pymethods]
impl Prepared {
    /// For operands of `shapes` and `dtype`, if they can have a chain and the configuration asks for no more.
    #[staticmethod]
    fn of(
        expression: &str,
        shapes: Vec<Vec<usize>>,
        dtype: &str,
        path: Vec<Vec<usize>>,
        is_column_major: bool,
    ) -> Result<Option<Self>> {
        if Direct::new(None, None)?.is_none() {
            return Ok(None);
        }
        let dtype: DType = dtype.parse()?;
        let view =
            |shape: &Vec<usize>| View { bytes: &[], layout: Layout::row_major(dtype, shape) };
        let views: Vec<View<'_>> = shapes.iter().map(view).collect();
        let order = if is_column_major { Order::ColumnMajor } else { Order::RowMajor };
        let chain = chain_for(expression, &views, Some(&path), order, &Interrupt::default());
        Ok(chain.filter(|_| Direct::has_kernels_for(dtype)).map(|chain| Self { chain }))
    }

    fn run<'py>(&self, py: Python<'py>, operands: &Bound<'py, PyTuple>) -> Outcome<'py> {
        let items = items_of(operands);
        let Some(operands) = Operands::of(&items, false) else { return Ok(None) };
        run(py, operands.through(&self.chain), self.chain.order, Limits::default())
    }
}
