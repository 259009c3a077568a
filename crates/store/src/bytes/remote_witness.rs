//! Telling whether what is on a server has changed.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use einstream_tensor::Result;

use super::{Origin, Version, Witness};

/// A job that begins this soon after an array was opened does not ask the server again. Should the array have
/// changed even so, the responses to its reads show that.
const FRESH_TIME: Duration = Duration::from_millis(100);

/// Compares a stamp with the one that the server gives now.
pub struct RemoteWitness<F> {
    stamp: u64,
    present_stamp: F,
    opened: Instant,
    is_first_look: AtomicBool,
}

impl<F: Fn() -> Result<Option<u64>> + Send + Sync + 'static> RemoteWitness<F> {
    /// The origin at `path`, which has `stamp`. `present_stamp` asks for that again, and gives `None` if it is gone.
    pub fn origin(path: &Path, stamp: u64, present_stamp: F) -> Origin {
        let is_first_look = AtomicBool::new(true);
        let witness = Self { stamp, present_stamp, opened: Instant::now(), is_first_look };
        Origin::new(path.into(), Version { stamp, last_written: None }, Box::new(witness))
    }
}

impl<F: Fn() -> Result<Option<u64>> + Send + Sync> Witness for RemoteWitness<F> {
    fn differs(&self, _path: &Path, is_thorough: bool) -> Result<bool> {
        let is_fresh =
            self.is_first_look.swap(false, Relaxed) && self.opened.elapsed() < FRESH_TIME;
        if is_fresh && !is_thorough {
            return Ok(false);
        }
        Ok((self.present_stamp)()? != Some(self.stamp))
    }
}
