//! Planning and running, with the interpreter's lock released.

use std::path::PathBuf;

use einstream::{Einsum, Error, Order, Plan, Report};
use einstream_tools::watch::Watch;
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::array::{self, Borrowed, native_dtype};
use crate::error::Result;
use crate::logging::relayed;
use crate::node::{Node, PyLocation, PyNumber};
use crate::progress::Pulse;

/// The attributes of `einstream._job.Options`.
#[derive(FromPyObject)]
pub struct Options {
    memory: Option<usize>,
    threads: Option<usize>,
    backend: Option<String>,
    rebalance: Option<bool>,
    scratch: Option<PathBuf>,
    chunks: Option<Vec<usize>>,
    compress: Option<String>,
    overwrite: bool,
    resume: bool,
    precision: Option<String>,
    rtol: Option<f64>,
    atol: Option<f64>,
    column_major: bool,
    beta: PyNumber,
    progress: Option<Py<PyAny>>,
    report: Option<PathBuf>,
    trace: Option<PathBuf>,
    shard: Option<(usize, usize)>,
    keeps_versions: bool,
}

/// Where a result goes, unless into a new array.
#[derive(FromPyObject)]
pub enum Out<'py> {
    /// A writable array in which no operand lies, and the name of its type.
    Array(Bound<'py, PyUntypedArray>, String),
    File(PyLocation),
}

/// The job of computing `node`, and what hears of its progress.
fn job_for<'a>(node: &Node, options: Options) -> Result<(Einsum<'a>, Pulse)> {
    let (pulse, order) =
        (Pulse::default(), if options.column_major { Order::ColumnMajor } else { Order::RowMajor });
    let mut job = Einsum::from(&node.0)
        .configured()?
        .order(order)
        .overwrite(options.overwrite)
        .resume(options.resume)
        .beta(options.beta);
    job = options.memory.into_iter().fold(job, Einsum::memory);
    job = options.threads.into_iter().fold(job, Einsum::threads);
    job = options.backend.into_iter().fold(job, Einsum::backend);
    job = options.rebalance.into_iter().fold(job, Einsum::rebalance);
    job = options
        .precision
        .as_deref()
        .map(str::parse)
        .transpose()?
        .into_iter()
        .fold(job, Einsum::precision);
    job = options
        .atol
        .into_iter()
        .fold(options.rtol.into_iter().fold(job, Einsum::rtol), Einsum::atol);
    job = options.scratch.into_iter().fold(job, Einsum::scratch);
    job = options.chunks.as_deref().into_iter().fold(job, Einsum::chunks);
    job = options
        .compress
        .as_deref()
        .map(str::parse)
        .transpose()?
        .into_iter()
        .fold(job, Einsum::compress);
    if options.keeps_versions {
        job = job.keeping_versions();
    }
    Ok((job.interrupted_by(pulse.interrupt()).on_progress(pulse.callback(options.progress)), pulse))
}

/// Plans the job, and passes the plan to `body`.
fn with_plan<T>(
    py: Python<'_>,
    (node, out, options): (&Node, Option<Out<'_>>, Options),
    body: impl FnOnce(&mut Plan<'_>, Pulse) -> Result<T>,
) -> Result<T> {
    let mut borrowed;
    let shard = options.shard;
    let (job, pulse) = job_for(node, options)?;
    let plan = match out {
        None => py.detach(|| job.plan()),
        Some(Out::File(location)) => py.detach(|| job.plan_shard_to(location, shard)),
        Some(Out::Array(array, dtype)) => {
            borrowed = Borrowed::new(&array, dtype.parse()?)?;
            let view = borrowed.0.view_mut(borrowed.1.clone());
            py.detach(|| job.plan_into(view))
        }
    };
    body(&mut pulse.check(py, plan)?, pulse)
}

/// Warns now, and not when the run is over, if that would be in years.
fn warn_of_time(py: Python<'_>, plan: &mut Plan<'_>) -> Result<()> {
    if let Some(warning) = plan.take_time_warning() {
        py.import("einstream._errors")?.call_method1("warn_of_time", (warning,))?;
    }
    Ok(())
}

pub fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string(value).map_err(Error::caused_by)?)
}

/// A new array as `layout` describes it, and its bytes.
pub fn allocate<'py>(
    py: Python<'py>,
    layout: &einstream::internal::Layout,
) -> Result<(Bound<'py, PyAny>, Borrowed)> {
    static ALLOCATE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let is_column_major = !layout.strides.is_sorted_by(|slower, faster| slower >= faster);
    let arguments = (PyTuple::new(py, &layout.shape)?, layout.dtype.name(), is_column_major);
    let array = ALLOCATE.import(py, "einstream._arrays", "allocate")?.call1(arguments)?;
    let (borrowed, _) = Borrowed::new(array.cast().map_err(PyErr::from)?, layout.dtype)?;
    Ok((array, borrowed))
}

/// Runs a plan into a new array.
fn run_into_new<'py>(
    py: Python<'py>,
    plan: &mut Plan<'_>,
    pulse: Pulse,
    wants_steps: bool,
) -> Result<(Bound<'py, PyAny>, Report)> {
    let layout = plan.layout()?.clone();
    let (array, mut borrowed) = allocate(py, &layout)?;
    let bytes = borrowed.view_mut(layout).bytes;
    // Getting the lock back can take longer than a tiny job does.
    let outcome = if plan.is_instant() {
        plan.run_into(bytes, wants_steps)
    } else {
        py.detach(|| plan.run_into(bytes, wants_steps))
    };
    Ok((array, pulse.finish(py, outcome)?))
}

/// The plan as JSON and as text.
#[pyfunction]
pub fn forecast(
    py: Python<'_>,
    node: &Node,
    out: Option<Out<'_>>,
    options: Options,
) -> Result<(String, String)> {
    relayed(py, || {
        with_plan(py, (node, out, options), |plan, _| {
            Ok((json(&plan.forecast())?, plan.to_string()))
        })
    })
}

/// Forgets all earlier runs of a shard's job.
#[pyfunction]
pub fn restart(py: Python<'_>, node: &Node, out: Option<Out<'_>>, options: Options) -> Result<()> {
    relayed(py, || with_plan(py, (node, out, options), |plan, _| Ok(plan.restart()?)))
}

/// The plan as a program for `target`.
#[pyfunction]
pub fn emit(
    py: Python<'_>,
    node: &Node,
    out: Option<Out<'_>>,
    options: Options,
    target: &str,
) -> Result<String> {
    relayed(py, || with_plan(py, (node, out, options), |plan, _| Ok(plan.emit(target)?)))
}

/// What a check of `result` against `node` finds, as JSON and as text.
#[pyfunction]
pub fn verify(
    py: Python<'_>,
    node: &Node,
    result: &Node,
    options: Options,
) -> Result<(String, String)> {
    relayed(py, || {
        let (job, pulse) = job_for(node, options)?;
        let found = pulse.finish(py, py.detach(|| job.verify(&result.0)))?;
        Ok((json(&found)?, found.to_string()))
    })
}

/// The new array, the stored result's node or `None`; and the report as JSON.
#[pyfunction]
pub fn run<'py>(
    py: Python<'py>,
    node: &Node,
    out: Option<Out<'py>>,
    options: Options,
) -> Result<(Bound<'py, PyAny>, String)> {
    let (is_new, is_file) =
        (out.is_none(), matches!(out, Some(Out::File(_))) && options.shard.is_none());
    let body = |plan: &mut Plan<'_>, pulse: Pulse| {
        if is_new {
            run_into_new(py, plan, pulse, true)
        } else if is_file {
            let outcome = pulse.finish(py, py.detach(|| plan.run()))?;
            Ok((Bound::new(py, Node(outcome.tensor))?.into_any(), outcome.report))
        } else {
            Ok((py.None().into_bound(py), pulse.finish(py, py.detach(|| plan.execute()))?))
        }
    };
    let (report, trace) = (options.report.clone(), options.trace.clone());
    let watch = Watch { report: report.as_deref(), trace: trace.as_deref() };
    let watched = |plan: &mut Plan<'_>, pulse| {
        warn_of_time(py, plan)?;
        watch.run(plan, |plan| body(plan, pulse))
    };
    let (result, report) = relayed(py, || with_plan(py, (node, out, options), watched))?;
    Ok((result, json(&report)?))
}

/// An einsum of plain numpy arrays with no options, at the least cost per call. `None` if an operand
/// is anything else, or the result is to be checked.
#[pyfunction]
pub fn quick_einsum<'py>(
    py: Python<'py>,
    arguments: &Bound<'py, PyTuple>,
    keeps_order: bool,
) -> Result<Option<Bound<'py, PyAny>>> {
    relayed(py, || plain_einsum(py, arguments, keeps_order))
}

fn plain_einsum<'py>(
    py: Python<'py>,
    arguments: &Bound<'py, PyTuple>,
    keeps_order: bool,
) -> Result<Option<Bound<'py, PyAny>>> {
    let config = &einstream::internal::config()?.values;
    if config.rtol.or(config.atol).is_some() {
        return Ok(None);
    }
    let mut items = arguments.iter_borrowed();
    let Some(expression) = items.next().and_then(|first| {
        first.extract::<std::borrow::Cow<'_, str>>().ok().map(|text| Einsum::new(&text))
    }) else {
        return Ok(None);
    };
    let (mut job, mut is_column_major, mut is_row_major) = (expression?, true, true);
    for item in items {
        // A subclass may have a mask.
        let Some(array) = item.cast::<PyUntypedArray>().ok().filter(|array| array::is_plain(array))
        else {
            return Ok(None);
        };
        let Some(dtype) = native_dtype(&array) else { return Ok(None) };
        (is_column_major, is_row_major) = (
            is_column_major && array.is_fortran_contiguous(),
            is_row_major && array.is_c_contiguous(),
        );
        job = job.operand(array::tensor(&array, dtype)?);
    }
    let order = if keeps_order && is_column_major && !is_row_major {
        Order::ColumnMajor
    } else {
        Order::RowMajor
    };
    let pulse = Pulse::default();
    let job = job.order(order).on_progress(pulse.callback(None));
    // Only many operands make planning slow.
    let mut plan = if arguments.len() > 8 {
        let job = job.interrupted_by(pulse.interrupt());
        pulse.check(py, py.detach(|| job.plan()))?
    } else {
        job.plan()?
    };
    warn_of_time(py, &mut plan)?;
    Ok(Some(run_into_new(py, &mut plan, pulse, false)?.0))
}
