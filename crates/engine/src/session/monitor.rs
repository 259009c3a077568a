//! Those who follow a run while it lasts.

use std::ops::ControlFlow;
use std::sync::Arc;

use einstream_runtime::{Norms, Timeline};
use einstream_tensor::ViewMut;

/// Hears the share of the work that is done, many times a second. It stops the run by breaking.
pub type Progress<'a> = Box<dyn FnMut(f64) -> ControlFlow<()> + Send + 'a>;

/// Who hears of a job's runs. This is the only state that runs change; a session has none.
#[derive(Default)]
pub struct Monitor<'a> {
    /// The user's callback.
    pub progress: Option<Progress<'a>>,
    /// Where to note what each thread does.
    pub timeline: Option<Arc<Timeline>>,
    /// The share that the callback hears, during a run that only serves another. A check before the
    /// main run holds it at 0, and a merge after it at 1. The callback can still stop such a run.
    pub(crate) held_share: Option<f64>,
    /// Where a run notes the norms of its operands and its result, while those are wanted.
    pub(crate) norms: Option<Norms>,
    /// Where a run puts its computation's side results, by number.
    pub(crate) side_outputs: Vec<ViewMut<'a>>,
}

impl<'a> Monitor<'a> {
    /// A monitor with a callback.
    pub fn with_progress(callback: impl FnMut(f64) -> ControlFlow<()> + Send + 'a) -> Self {
        Self { progress: Some(Box::new(callback)), ..Self::default() }
    }

    /// Passes on the `share` of the present run that is done. Returns whether to go on.
    pub(crate) fn tell(&mut self, share: f64) -> ControlFlow<()> {
        match &mut self.progress {
            Some(callback) => callback(self.held_share.unwrap_or(share)),
            None => ControlFlow::Continue(()),
        }
    }
}
