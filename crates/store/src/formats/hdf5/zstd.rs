//! Datasets in zstd. The library will not create one unless it has that compressor itself, which
//! needs a newer Rust. So the dataset is created with a stand-in filter, whose number is changed
//! once the file is closed.

use einstream_tensor::Result;
use rust_hdf5::FilterPipeline;
use rust_hdf5::format::messages::MSG_FILTER_PIPELINE;
use rust_hdf5::format::messages::filter::{FILTER_LZ4, FILTER_ZSTD};

use super::edit::Editor;
use super::objects::invalid;
use crate::commit::StagedFile;

/// Shuffle and zstd; or with `is_stand_in`, what the library is told in their place.
pub fn pipeline(is_stand_in: bool) -> FilterPipeline {
    let mut pipeline = FilterPipeline::shuffle_deflate(1);
    pipeline.filters.truncate(1);
    pipeline.filters.extend(FilterPipeline::zstd(1).filters);
    pipeline.filters[1].name = Some("zstd".into());
    pipeline.filters[1].id = if is_stand_in { FILTER_LZ4 } else { FILTER_ZSTD };
    pipeline
}

/// Changes the stand-in of the dataset `name` to zstd.
pub fn replace_stand_in(staged: &StagedFile, name: &str) -> Result<()> {
    Editor::open(staged)?.amend(name, MSG_FILTER_PIPELINE, |body| {
        let is_stand_in = |pair: &&mut [u8; 2]| **pair == FILTER_LZ4.to_le_bytes();
        let Some(pair) = body.as_chunks_mut().0.iter_mut().find(is_stand_in) else {
            return invalid("its filter was not written");
        };
        *pair = FILTER_ZSTD.to_le_bytes();
        Ok(())
    })
}
