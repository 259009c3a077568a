//! The threads, and the part of the budget that they need before any tile.

use einstream_tensor::{ArrayInfo, Medium, SIEVE_BYTES};

use crate::Request;
use crate::term::Forest;

/// Arrays smaller than this together are read and written by the computing thread.
const MIN_THREADED_IO_BYTES: f64 = 65536.0;

#[derive(Clone, Copy, Debug)]
pub struct Threads {
    pub compute: usize,
    pub workspace_bytes: usize,
    pub io: usize,
    pub io_workspace_bytes: usize,
}

impl Threads {
    /// One thread of each kind, with the least that they work in.
    pub fn least(forest: &Forest, request: &Request) -> Self {
        let io_workspace_bytes =
            arrays(forest, request).map(|info| info.workspace_bytes).max().unwrap_or(0);
        Self {
            compute: 1,
            workspace_bytes: request.machine.min_workspace_bytes,
            io: 1,
            // Scratch files are sieved too, and a view of one adds its own needs to that.
            io_workspace_bytes: io_workspace_bytes + SIEVE_BYTES / 16,
        }
    }

    /// As many threads and as much workspace as help, within a modest share of the budget.
    pub fn share(forest: &Forest, request: &Request) -> Self {
        let (machine, least) = (&request.machine, Self::least(forest, request));
        let budget = request.budget_bytes.saturating_sub(request.reserved_bytes);
        let steps = forest.terms.iter().filter(|term| term.as_step().is_some());
        let points = steps
            .map(|term| forest.len_of(term.labels.iter().chain(term.reduced())))
            .fold(0.0, f64::max);
        let largest =
            forest.terms.iter().map(|term| forest.len_of(&term.labels)).fold(0.0, f64::max);
        let useful =
            (64.0 * largest).max(points.min((4 * machine.threads * least.workspace_bytes) as f64));
        let workspace_bytes = (machine
            .ideal_workspace_bytes
            .min((budget as f64 * machine.workspace_percent as f64 / 100.0) as usize)
            .min(useful as usize))
        .max(least.workspace_bytes);

        let files = || arrays(forest, request).filter(|info| info.medium != Medium::Memory);
        let wanted = match files().any(|info| info.medium == Medium::Coded) {
            _ if files().map(ArrayInfo::bytes).sum::<f64>() < MIN_THREADED_IO_BYTES => 1,
            true => machine.threads.max(2),
            false => (machine.threads / 2).clamp(2, 8),
        };
        Self {
            compute: machine.threads.min(workspace_bytes / least.workspace_bytes),
            workspace_bytes,
            io: wanted.min(budget / 3 / least.io_workspace_bytes).max(1),
            ..least
        }
    }

    pub fn bytes(&self) -> usize {
        self.workspace_bytes.saturating_add(self.io.saturating_mul(self.io_workspace_bytes))
    }
}

fn arrays<'a>(forest: &'a Forest, request: &'a Request) -> impl Iterator<Item = &'a ArrayInfo> {
    forest.terms.iter().filter_map(|term| Some(&term.as_load()?.info)).chain([&request.output])
}
