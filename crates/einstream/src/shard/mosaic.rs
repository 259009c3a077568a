//! Arrays side by side, read as one.

use einstream_store::Source;
use einstream_tensor::{ArrayInfo, Region, Result, ViewMut};

use crate::Tensor;

struct Mosaic {
    info: ArrayInfo,
    parts: Vec<(Region, Tensor<'static>)>,
}

/// The array of `shape` that `parts` cover. They are stored alike, and there is one at least.
pub fn join(shape: &[usize], parts: Vec<(Region, Tensor<'static>)>) -> Tensor<'static> {
    let infos = || parts.iter().filter_map(|part| Some(part.1.source()?.info()));
    let first = infos().next().expect("a part is stored").clone();
    let (index_bytes, shape) = (infos().map(|own| own.index_bytes).sum(), shape.into());
    Tensor::from_source(Mosaic {
        info: ArrayInfo { shape, index_bytes, absent_millionths: 0, ..first },
        parts,
    })
}

impl Source for Mosaic {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        let mut total = 0;
        for (block, part) in &self.parts {
            let shared = block.intersect(region);
            if let Some(source) = part.source().filter(|_| !shared.is_empty()) {
                total += source.read(
                    &shared.relative_to(block),
                    into.slice(&shared.relative_to(region)),
                    workspace,
                )?;
            }
        }
        Ok(total)
    }
}
