//! A way to stop planning.

use std::sync::Arc;

/// Asked often while a job is planned. By default it never stops anything.
#[derive(Clone, Default)]
pub struct Interrupt(Option<Arc<dyn Fn() -> bool + Send + Sync>>);

impl Interrupt {
    /// `is_raised` must be quick, and once it has said yes it must go on doing so.
    pub fn new(is_raised: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(is_raised)))
    }

    /// Whether to stop. Whatever is then half done is returned, and thrown away at the top.
    pub(crate) fn is_raised(&self) -> bool {
        self.0.as_ref().is_some_and(|is_raised| is_raised())
    }
}
