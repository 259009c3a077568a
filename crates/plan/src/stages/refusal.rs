//! The errors for a budget that is too small. Each names a budget that would do.

use einstream_tensor::{Error, Message, OptionName, Result, message};

use crate::request::Request;

/// The room for tiles in the budget that is named for a graph that is too long to plan.
const AMPLE_TILE_BYTES: usize = 16 << 20;

/// That budget also has room for this many threads to read or write the most demanding array.
const AMPLE_IO_THREADS: f64 = 4.0;

/// The error for a job that was planned, and found to need `least_bytes`.
pub fn budget_too_small(request: &Request, least_bytes: f64) -> Error {
    // A compressed chunk is held whole, several times, while it is written.
    let is_bound_by_chunks = request.output.chunks.is_some()
        && 2 * request.output.workspace_bytes > request.budget_bytes;
    let advice = if is_bound_by_chunks {
        message!(", or an output with smaller ", OptionName::Chunks)
    } else if request.restrictions.forbids_scratch {
        message!(", or allow ", OptionName::Scratch)
    } else {
        Message::default()
    };
    Error::over_budget(request.budget_bytes, least_bytes, advice)
}

/// Refuses a graph whose planning alone would break the budget. What its tiles need is then not
/// known, so the budget that is named leaves ample room for them.
pub fn check_graph_fits(request: &Request) -> Result<()> {
    let charge = request.graph_charge();
    if charge <= request.budget_bytes {
        return Ok(());
    }
    let index_bytes: f64 = request.arrays().map(|info| info.index_bytes as f64).sum();
    let io_workspace_bytes = request.arrays().map(|info| info.workspace_bytes).max().unwrap_or(0);
    let ample_bytes = (2 * charge + AMPLE_TILE_BYTES) as f64
        + request.reserved_bytes as f64
        + index_bytes
        + AMPLE_IO_THREADS * io_workspace_bytes as f64;
    let advice = ", because it has so many operations; or compute it in parts";
    Err(Error::over_budget(request.budget_bytes, ample_bytes, advice).settled(request.budget_bytes))
}
