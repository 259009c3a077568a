//! A job's output as the check and the retries need it: to read back, and to write in part.

use einstream_runtime::Output;
use einstream_store::{Sink, Source};
use einstream_tensor::{ArrayInfo, Region, Result, View, ViewMut};

use super::derived;
use crate::array::Array;
use crate::computation::Computation;

/// What `output` holds.
pub fn contents<'a>(output: &'a Output<'_>) -> Result<Computation<'a>> {
    Ok(derived::of_array(match output {
        Output::Memory(view) => Array::from_bytes(&*view.bytes, view.layout.clone())?,
        &Output::Sink(sink, _) => Array::from_source(Written(sink)),
    }))
}

/// A stand-in for the [`contents`] of an output like `info`, for planning.
pub fn unwritten(info: &ArrayInfo) -> Computation<'static> {
    derived::of_array(Array::stand_in(info))
}

/// `output` for one run, after which the caller has it again.
pub fn lend<'a>(output: &'a mut Output<'_>) -> Output<'a> {
    match output {
        Output::Memory(view) => {
            Output::Memory(ViewMut { bytes: view.bytes, layout: view.layout.clone() })
        }
        &mut Output::Sink(sink, journal) => Output::Sink(sink, journal),
    }
}

/// Has `write` replace all that another plan has written to `output`. A file no longer holds zeros, and its journal
/// is of that plan.
pub fn written_anew<T>(output: &mut Output<'_>, write: impl FnOnce(&mut Output<'_>) -> T) -> T {
    let &mut Output::Sink(sink, _) = output else { return write(output) };
    let whole = Region::whole(&sink.info().shape);
    write(&mut Output::Sink(&Window::new(sink, &whole), None))
}

/// What has been written to a sink, as a source.
struct Written<'a>(&'a dyn Sink);

impl Source for Written<'_> {
    fn info(&self) -> &ArrayInfo {
        self.0.info()
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.0.read_back(region, into, workspace)
    }
}

/// A box of a sink, as a sink of its own.
pub struct Window<'a> {
    whole: &'a dyn Sink,
    region: &'a Region,
    info: ArrayInfo,
}

impl<'a> Window<'a> {
    /// The box `region` of `whole`. It must begin where a chunk does, so that it has the same chunks.
    pub fn new(whole: &'a dyn Sink, region: &'a Region) -> Self {
        let layout = whole.info().layout.as_ref().map(|layout| layout.slice(region));
        let info = ArrayInfo { shape: region.shape.clone(), layout, ..whole.info().clone() };
        Self { whole, region, info }
    }
}

impl Sink for Window<'_> {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.whole.write(&region.placed_in(self.region), data, workspace)
    }

    fn read_back(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        self.whole.read_back(&region.placed_in(self.region), into, workspace)
    }
}
