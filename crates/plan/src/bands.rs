//! A tile on the diagonal of a packed result is computed in *bands*, which leave out most of its upper part:
//!
//! ```text
//!   0 . . .
//!   0 1 . .      four bands of columns cover 10/16 of the square
//!   0 1 2 .
//!   0 1 2 3
//! ```

use einstream_tensor::{IndexMap, Operation, Region};

use crate::plan::Stage;
use crate::term::{Label, Term};

/// No band is narrower than this, and each but the last is a multiple of it. Narrower products are slow.
const BAND_MULTIPLE: usize = 24;

/// More bands than this would save little more.
const MAX_BANDS: usize = 8;

/// The labels of the pair that the last of a target's `views` unpacks, if `step` gains from bands.
pub fn banded_labels(
    step: &Term,
    views: &[IndexMap],
    axes: &[Option<Label>],
) -> Option<[Label; 2]> {
    let &IndexMap::UnpackTril(axis, _) = views.last()? else { return None };
    matches!(step.operation()?, Operation::Product { .. }).then_some([axes[axis]?, axes[axis + 1]?])
}

fn band_width(columns: usize) -> usize {
    columns.div_ceil(MAX_BANDS).next_multiple_of(BAND_MULTIPLE)
}

/// The share of the tiles that are not wholly above the diagonal, which their bands cover. The tiles are
/// `rows` by `columns`, in a square of `side`.
pub fn banded_share(side: usize, rows: usize, columns: usize) -> f64 {
    let covered = |step: usize| 0.5 + 0.5 * (step as f64 / side as f64).min(1.0);
    covered(band_width(columns).min(columns)) / covered(rows.max(columns))
}

impl Stage {
    /// The bands of the part `region` of the nest of `step`, which computes the result's tile, as boxes within
    /// that part; or `None` if all of it is to be computed.
    pub fn stored_bands(&self, step: &Term, region: &Region) -> Option<Vec<Region>> {
        let labels = banded_labels(step, &self.target_views, &self.target_axes)?;
        let [rows, columns] = labels.map(|label| step.labels.iter().position(|&own| own == label));
        let (rows, columns) = (rows?, columns?);
        if region.end(columns) <= region.start[rows] + 1 {
            return None;
        }
        let width = band_width(region.shape[columns]);
        let mut bands = Vec::new();
        for first in
            (region.start[columns]..region.end(columns).min(region.end(rows))).step_by(width)
        {
            let mut band = Region::whole(&region.shape);
            band.start[columns] = first - region.start[columns];
            band.shape[columns] = width.min(region.end(columns) - first);
            band.start[rows] = first.saturating_sub(region.start[rows]);
            band.shape[rows] -= band.start[rows];
            bands.push(band);
        }
        Some(bands)
    }
}
