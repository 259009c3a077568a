//! The sizes of the blocks that products are packed in, which tuning may change.

/// How a product uses the caches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct BlockSizes {
    /// Bytes along the sum in one packed row. A strip of rows stays in the first-level cache.
    pub depth_bytes: usize,
    /// The share of the second-level cache for the block that those rows are multiplied with.
    pub panel_percent: usize,
}

impl Default for BlockSizes {
    fn default() -> Self {
        Self { depth_bytes: 3072, panel_percent: 57 }
    }
}
