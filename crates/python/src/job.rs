//! Planning and running, with the interpreter's lock released.

use std::borrow::Cow;
use std::path::PathBuf;

use einstream_engine::array::function;
use einstream_engine::job::{Place, Together};
use einstream_engine::report::warning_of;
use einstream_engine::shard::ShardNumber;
use einstream_engine::{Contraction, Job, Monitor, Options, PlannedJob, Report, Session};
use einstream_plan::Interrupt;
use einstream_tensor::{Error, Layout, Order};
use einstream_tools::watch::Watch;
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;

use crate::array::{self, Borrowed, native_dtype};
use crate::direct::MAX_QUICK_OPERANDS;
use crate::error::{Result, with_keywords};
use crate::function::Function;
use crate::location::PyLocation;
use crate::logging::relayed;
use crate::node::{Node, PyNumber};
use crate::progress::Pulse;
use crate::receiver::Receiver;

/// The attributes of `einstream._job.Request`.
#[derive(FromPyObject)]
pub struct Request<'py> {
    options: Bound<'py, PyAny>,
    scratch: Option<PathBuf>,
    beta: PyNumber,
    progress: Option<Py<PyAny>>,
    report: Option<PathBuf>,
    trace: Option<PathBuf>,
    shard: Option<(usize, usize)>,
    keeps_versions: bool,
    kept_plan: Option<PyRef<'py, KeptPlan>>,
}

/// A plan that was shown to the user, in the form of a session that makes no other.
#[pyclass(frozen, module = "einstream._native")]
pub struct KeptPlan(Session);

/// Where a result goes, unless into a new array.
#[derive(FromPyObject)]
pub enum Out<'py> {
    /// A writable array in which no operand lies, and the name of its type.
    Array(Bound<'py, PyUntypedArray>, String),
    File(PyLocation),
    /// Functions that write and read the boxes of an array of the result's type, and the shape of its chunks.
    Functions(Py<PyAny>, Py<PyAny>, Vec<usize>),
}

/// The engine's options, from a dictionary of them by name.
pub fn options_from(keywords: &Bound<'_, PyAny>) -> Result<Options> {
    pythonize::depythonize(keywords).map_err(|error| {
        // The Python side has checked the types, so what is left is a wrong value.
        let cause = PyErr::from(error);
        Error::request(cause.value(keywords.py()).to_string()).into()
    })
}

pub fn json(value: &impl serde::Serialize) -> Result<String> {
    Ok(serde_json::to_string(value).map_err(Error::caused_by)?)
}

/// The job of computing `node`, and what hears of its progress.
fn job_for<'a>(node: &Node, request: Request<'_>) -> Result<(Job<'a>, Pulse)> {
    let session = match &request.kept_plan {
        Some(kept) => kept.0.clone(),
        None => {
            let options = Options { scratch: request.scratch, ..options_from(&request.options)? };
            Session::for_user(options)?
        }
    };
    let pulse = Pulse::default();
    let session = session.interrupted_by(Interrupt::new(pulse.interrupt()));
    let job = Job {
        beta: Some(request.beta.into()),
        keeps_versions: request.keeps_versions,
        monitor: Monitor::with_progress(pulse.callback(request.progress)),
        ..Job::new(Contraction::of(&node.0), session)
    };
    Ok((job, pulse))
}

/// Plans computing `node` into `out`, and passes the plan to `body`.
fn with_plan<T>(
    py: Python<'_>,
    node: &Node,
    out: Option<Out<'_>>,
    request: Request<'_>,
    body: impl FnOnce(&mut PlannedJob<'_>, Pulse) -> Result<T>,
) -> Result<T> {
    relayed(py, || {
        let mut borrowed;
        let shard = request.shard.map(|(index, count)| ShardNumber { index, count });
        let (job, pulse) = job_for(node, request)?;
        let planned = match out {
            None => py.detach(|| job.plan_in_memory()),
            Some(Out::File(location)) => py.detach(|| job.plan_to(&location.into(), shard)),
            Some(Out::Array(array, dtype)) => {
                let layout;
                (borrowed, layout) = Borrowed::new(&array, dtype.parse()?)?;
                let view = borrowed.view_mut(layout);
                py.detach(|| job.plan_into(view))
            }
            Some(Out::Functions(write, compute, chunks)) => {
                let mut info = function::describe(node.0.dtype(), node.0.shape(), Some(&chunks))?;
                // The other library copies a chunk, and compresses it.
                info.workspace_bytes *= 3;
                let receiver = Receiver { reader: Function { info, compute, rest: None }, write };
                py.detach(|| job.plan_into_sink(Box::new(receiver)))
            }
        };
        body(&mut pulse.check(py, planned)?, pulse)
    })
}

/// Warns now, and not when the run is over, if that would be in years.
fn warn_of_time(py: Python<'_>, planned: &mut PlannedJob<'_>) -> Result<()> {
    if let Some(warning) = planned.take_time_warning() {
        py.import("einstream._errors")?.call_method1("warn_of_time", (with_keywords(&warning),))?;
    }
    Ok(())
}

/// A new array as `layout` describes it, and its bytes.
pub fn allocate<'py>(py: Python<'py>, layout: &Layout) -> Result<(Bound<'py, PyAny>, Borrowed)> {
    static ALLOCATE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let is_column_major = !layout.strides.is_sorted_by(|slower, faster| slower >= faster);
    let arguments = (PyTuple::new(py, &layout.shape)?, layout.dtype.name(), is_column_major);
    let array = ALLOCATE.import(py, "einstream._arrays", "allocate")?.call1(arguments)?;
    let (borrowed, _) = Borrowed::new(array.cast().map_err(PyErr::from)?, layout.dtype)?;
    Ok((array, borrowed))
}

/// Has `run` run a planned job into the bytes of a new array.
fn run_into_new<'py, 'a, T: Send>(
    py: Python<'py>,
    planned: &mut PlannedJob<'a>,
    pulse: Pulse,
    run: fn(&mut PlannedJob<'a>, &mut [u8]) -> einstream_tensor::Result<T>,
) -> Result<(Bound<'py, PyAny>, T)> {
    let layout = planned.layout()?.clone();
    let (array, mut borrowed) = allocate(py, &layout)?;
    let bytes = borrowed.view_mut(layout).bytes;
    // Getting the lock back can take longer than a tiny job does.
    let outcome =
        if planned.is_instant() { run(planned, bytes) } else { py.detach(|| run(planned, bytes)) };
    Ok((array, pulse.finish(py, outcome)?))
}

/// The plan as JSON, as text, and as something to run; and its order.
#[pyfunction]
pub fn forecast(
    py: Python<'_>,
    node: &Node,
    out: Option<Out<'_>>,
    request: Request<'_>,
) -> Result<(String, String, KeptPlan, Vec<[usize; 2]>)> {
    with_plan(py, node, out, request, |planned, _| {
        let kept = KeptPlan(planned.session_that_repeats_it());
        Ok((json(&planned.forecast())?, planned.to_string(), kept, planned.path()))
    })
}

/// Forgets all earlier runs of a shard's job.
#[pyfunction]
pub fn restart(
    py: Python<'_>,
    node: &Node,
    out: Option<Out<'_>>,
    request: Request<'_>,
) -> Result<()> {
    with_plan(py, node, out, request, |planned, _| Ok(py.detach(move || planned.restart())?))
}

/// The plan as a program for `target`.
#[pyfunction]
pub fn emit(
    py: Python<'_>,
    node: &Node,
    out: Option<Out<'_>>,
    request: Request<'_>,
    target: &str,
) -> Result<String> {
    with_plan(py, node, out, request, |planned, _| Ok(planned.emit(target)?))
}

/// What a check of `result` against `node` finds, as JSON and as text.
#[pyfunction]
pub fn verify(
    py: Python<'_>,
    node: &Node,
    result: &Node,
    request: Request<'_>,
) -> Result<(String, String)> {
    relayed(py, || {
        let (job, pulse) = job_for(node, request)?;
        let found = pulse.finish(py, py.detach(|| job.verify((&result.0).into())))?;
        Ok((json(&found)?, found.to_string()))
    })
}

/// The new array, the stored result's node or `None`; and the report as JSON.
#[pyfunction]
pub fn run<'py>(
    py: Python<'py>,
    node: &Node,
    out: Option<Out<'py>>,
    request: Request<'_>,
) -> Result<(Bound<'py, PyAny>, String)> {
    let is_new = out.is_none();
    let is_whole_file = matches!(out, Some(Out::File(_))) && request.shard.is_none();
    let run = |planned: &mut PlannedJob<'_>, pulse: Pulse| -> Result<(Bound<'py, PyAny>, Report)> {
        if is_new {
            run_into_new(py, planned, pulse, PlannedJob::run_into)
        } else if is_whole_file {
            let outcome = pulse.finish(py, py.detach(|| planned.run()))?;
            Ok((Bound::new(py, Node(outcome.tensor))?.into_any(), outcome.report))
        } else {
            let report = pulse.finish(py, py.detach(|| planned.execute()))?;
            Ok((py.None().into_bound(py), report))
        }
    };
    let report_path = request.report.clone();
    let trace_path = request.trace.clone();
    let watch = Watch { report: report_path.as_deref(), trace: trace_path.as_deref() };
    let (result, mut report) = with_plan(py, node, out, request, |planned, pulse| {
        warn_of_time(py, planned)?;
        watch.run(planned, |planned| run(planned, pulse))
    })?;
    report.warning = warning_of(&report).map(with_keywords);
    Ok((result, json(&report)?))
}

/// Computes `nodes` together, each into its one of `outs`. Returns the new array of each that has none, and
/// the report as JSON. A page and a trace are those of the first job.
#[pyfunction]
pub fn run_together<'py>(
    py: Python<'py>,
    nodes: Vec<PyRef<'py, Node>>,
    outs: Vec<Option<Out<'py>>>,
    request: Request<'_>,
) -> Result<(Vec<Bound<'py, PyAny>>, String)> {
    let report_path = request.report.clone();
    let trace_path = request.trace.clone();
    let watch = Watch { report: report_path.as_deref(), trace: trace_path.as_deref() };
    let shard = request.shard.map(|(index, count)| ShardNumber { index, count });
    relayed(py, || {
        watch.check()?;
        let (Job { session, monitor, .. }, pulse) = job_for(&nodes[0], request)?;
        let mut together = Together { monitor, shard, ..Together::new(session) };
        let mut new_arrays = Vec::new();
        let mut locations = Vec::new();
        let mut memory = Vec::new();
        for (node, out) in nodes.iter().zip(outs) {
            match out {
                Some(Out::File(location)) => {
                    locations.push(Some(location.into()));
                    continue;
                }
                Some(Out::Array(array, dtype)) => {
                    memory.push(Borrowed::new(&array, dtype.parse()?)?)
                }
                Some(Out::Functions(..)) => {
                    return Err(
                        Error::request("only a lone result can be written through Python").into()
                    );
                }
                None => {
                    let layout = together.reserve(&node.0)?;
                    let (array, borrowed) = allocate(py, &layout)?;
                    new_arrays.push(array);
                    memory.push((borrowed, layout));
                }
            }
            locations.push(None);
        }
        let mut views =
            memory.iter_mut().map(|(borrowed, layout)| borrowed.view_mut(layout.clone()));
        let places = locations.into_iter().filter_map(|location| {
            location.map(Place::File).or_else(|| views.next().map(Place::Memory))
        });
        let results = nodes.iter().map(|node| node.0.clone()).zip(places).collect();
        let outcome = py.detach(|| {
            let mut unused_watch = Some(watch);
            together.run(results, &mut |planned| {
                let watch = unused_watch.take().unwrap_or_default();
                Ok(watch.run(planned, |planned| planned.execute().map(|report| ((), report)))?.1)
            })
        });
        let mut report = pulse.finish(py, outcome)?;
        watch.write_json(&report)?;
        report.warning = warning_of(&report).map(with_keywords);
        Ok((new_arrays, json(&report)?))
    })
}

/// An einsum of plain numpy arrays with no options, at the least cost per call. `None` if an operand
/// is anything else, or the result is to be checked.
#[pyfunction]
pub fn quick_einsum<'py>(
    py: Python<'py>,
    arguments: &Bound<'py, PyTuple>,
    keeps_order: bool,
) -> Result<Option<Bound<'py, PyAny>>> {
    relayed(py, || {
        let Some((contraction, operands_order)) = plain_contraction(arguments)? else {
            return Ok(None);
        };
        let order = if keeps_order { operands_order } else { Order::RowMajor };
        let session = Session::for_user(Options { order, ..Options::default() })?;
        if session.options().tolerance().is_some() {
            return Ok(None);
        }
        let pulse = Pulse::default();
        let monitor = Monitor::with_progress(pulse.callback(None));
        let mut job = Job { monitor, ..Job::new(contraction, session) };
        let mut planned = if job.contraction.operands.len() > MAX_QUICK_OPERANDS {
            job.session = job.session.interrupted_by(Interrupt::new(pulse.interrupt()));
            pulse.check(py, py.detach(|| job.plan_in_memory()))?
        } else {
            job.plan_in_memory()?
        };
        warn_of_time(py, &mut planned)?;
        let (array, ()) = run_into_new(py, &mut planned, pulse, PlannedJob::run_into_unreported)?;
        Ok(Some(array))
    })
}

/// The einsum of `arguments`, if they are text and then plain numpy arrays; and the order that numpy
/// would give its result, which is column-major if they all are and are not all row-major too.
fn plain_contraction(
    arguments: &Bound<'_, PyTuple>,
) -> Result<Option<(Contraction<'static>, Order)>> {
    let mut items = arguments.iter_borrowed();
    let Some(first) = items.next() else { return Ok(None) };
    let Ok(expression) = first.extract::<Cow<'_, str>>() else { return Ok(None) };
    let mut contraction = Contraction::parse(&expression)?;
    let mut are_column_major = true;
    let mut are_row_major = true;
    for item in items {
        let Ok(array) = item.cast::<PyUntypedArray>() else { return Ok(None) };
        // A subclass may have a mask.
        let Some(dtype) = native_dtype(&array).filter(|_| array::is_plain(&array)) else {
            return Ok(None);
        };
        are_column_major &= array.is_fortran_contiguous();
        are_row_major &= array.is_c_contiguous();
        contraction.operands.push(array::tensor(&array, dtype)?.into());
    }
    let is_column_major = are_column_major && !are_row_major;
    Ok(Some((contraction, if is_column_major { Order::ColumnMajor } else { Order::RowMajor })))
}
