//! A way to stop planning.

use std::sync::Arc;

/// A question that the planner asks often: should it stop? By default the answer is always no.
#[derive(Clone, Default)]
pub struct Interrupt(Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl Interrupt {
    /// `is_raised` must be quick, and once it has said yes it must go on doing so.
    pub fn new(is_raised: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(is_raised)))
    }

    /// Whether to stop. A search that stops may return a poor result or none. That is never used,
    /// since `plan_with` asks once more before it returns.
    pub(crate) fn is_raised(&self) -> bool {
        self.0.as_ref().is_some_and(|is_raised| is_raised())
    }
}
