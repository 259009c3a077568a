//! What `drop_below` leaves out of a file is an error in it, and counts toward a tolerance.

use einstream_store::Destination;
use einstream_tensor::{OptionName, Region, message};

use crate::options::Tolerance;
use crate::report::{ErrorFigures, Report};

/// Enters in `report` what was dropped as `output` was written.
pub fn note_dropped(report: &mut Report, output: &Destination, tolerance: Option<Tolerance>) {
    let dropped = output.options().take_dropped();
    report.add_dropped(dropped.chunks, dropped.norm);
    let (Some(tolerance), Some(limit)) = (tolerance, output.options().drop_below) else { return };
    // What an earlier run dropped is not known, and may be just under the limit in every chunk.
    let chunk_count = Region::whole(&output.info().shape).cells(&output.chunks()).len();
    let error =
        if report.tiles_reused > 0 { limit * (chunk_count as f64).sqrt() } else { dropped.norm };
    if error == 0.0 {
        return;
    }
    let ErrorFigures { norm, estimate, bound } = &mut report.error_figures;
    *estimate += error;
    *bound += error;
    report.error_estimate = Some(*estimate / *norm).filter(|relative| relative.is_finite());
    if *bound > tolerance.allowed(*norm) && report.warning.is_none() {
        report.set_warning(Some(message!(
            "the tolerance is not shown to be met: the chunks that were dropped have a norm of up to {error:.1e}; lower ",
            OptionName::DropBelow
        )));
    }
}
