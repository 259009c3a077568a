//! A reshape: a box of the view is a set of runs in row-major order, and each run a few boxes of
//! the source.
//!
//! For a 4 × 6 source seen as 24 elements, the run 4..15 is the end of row 0, all of row 1, and the start
//! of row 2: three boxes.

use std::ops::Range;

use einstream_tensor::{Dims, Layout, Region, Result, ViewMut, reshape_groups};

use crate::Source;

/// A box over some axes of the source, and its place in the destination.
struct Piece {
    region: Region,
    offset: isize,
    strides: Dims<isize>,
}

pub fn read(
    source: &dyn Source,
    shape: &[usize],
    region: &Region,
    into: ViewMut<'_>,
    workspace: &mut [u8],
) -> Result<u64> {
    let old = &source.info().shape;
    let mut reader = Reader {
        source,
        shape,
        region,
        groups: &reshape_groups(old, shape),
        into,
        workspace,
        total: 0,
    };
    reader.visit(0, &Piece { region: Region::default(), offset: 0, strides: Dims::new() })?;
    Ok(reader.total)
}

struct Reader<'a, 'b> {
    source: &'a dyn Source,
    shape: &'a [usize],
    region: &'a Region,
    /// Runs of the source's axes, each with the run of the view's that holds the same elements.
    groups: &'a [(Range<usize>, Range<usize>)],
    into: ViewMut<'b>,
    workspace: &'a mut [u8],
    total: u64,
}

impl Reader<'_, '_> {
    /// Reads every box that extends `outer`, which covers the groups before `group`.
    fn visit(&mut self, group: usize, outer: &Piece) -> Result<()> {
        let Some((from, to)) = self.groups.get(group).cloned() else {
            let Layout { dtype, offset, .. } = self.into.layout;
            let shape = outer.region.shape.clone();
            let strides = outer.strides.clone();
            let layout =
                Layout { dtype, shape, strides, offset: offset.wrapping_add_signed(outer.offset) };
            self.total += self.source.read(
                &outer.region,
                ViewMut { bytes: self.into.bytes, layout },
                self.workspace,
            )?;
            return Ok(());
        };
        let old = &self.source.info().shape[from];
        let new = &self.shape[to.clone()];
        let start = &self.region.start[to.clone()];
        let strides = Dims::from(&self.into.layout.strides[to.clone()]);
        // The last axes make one run as long as they are whole, and even in the destination.
        let mut rows = Dims::from(&self.region.shape[to]);
        let step = strides.last().copied().unwrap_or(0);
        let mut run = 1;
        for axis in (0..new.len()).rev() {
            if rows[axis] > 1 && strides[axis] != step * run as isize {
                break;
            }
            let taken = std::mem::replace(&mut rows[axis], 1);
            run *= taken;
            if taken < new[axis] {
                break;
            }
        }
        for row in Region::whole(&rows).indices() {
            let first =
                (0..new.len()).fold(0, |flat, axis| flat * new[axis] + start[axis] + row[axis]);
            let base: isize =
                row.iter().zip(&strides).map(|(&at, stride)| at as isize * stride).sum();
            let mut flat = first;
            while flat < first + run {
                let in_source = Region::first_box(old, flat..first + run);
                let mut piece = Piece {
                    region: Region::new(
                        &[&outer.region.start[..], &in_source.start].concat(),
                        &[&outer.region.shape[..], &in_source.shape].concat(),
                    ),
                    offset: outer.offset + base + (flat - first) as isize * step,
                    strides: outer.strides.clone(),
                };
                piece.strides.extend(
                    (1..=old.len())
                        .map(|next| step * old[next..].iter().product::<usize>() as isize),
                );
                self.visit(group + 1, &piece)?;
                flat += in_source.len();
            }
        }
        Ok(())
    }
}
