//! A tensor of ggml's quantized blocks, in its file or in memory.

use std::ops::Range;

use einstream_quant::ggml::{self, BlockType};
use einstream_tensor::{
    Allocation, ArrayInfo, DType, Encoded, Layout, LineFormat, Medium, Region, Result, ViewMut,
};

use crate::bytes::{Ranges, SharedObject};
use crate::formats::boxes::Spans;
use crate::formats::decoded::{self, RUN_LEN, read_runs};
use crate::formats::file_info;
use crate::{Backing, Source, StoredLines};

/// A tensor's blocks in a file, read as `f32`.
pub struct Blocks {
    file: SharedObject,
    /// Where the first block is.
    offset: u64,
    kind: &'static BlockType,
    format: LineFormat,
    /// The decoded elements, as if they were in memory.
    layout: Layout,
    info: ArrayInfo,
}

impl Blocks {
    /// `shape` must end in whole blocks.
    pub fn new(file: SharedObject, offset: u64, kind: &'static BlockType, shape: &[usize]) -> Self {
        let layout = Layout::row_major(DType::F32, shape);
        let mut info = file_info(layout.clone());
        info.encoded_millibytes = Some((1000 * kind.bytes / kind.len) as u32);
        // A run may begin within a block.
        let info = decoded::describe(info, (RUN_LEN / kind.len + 1) * kind.bytes);
        Self { file, offset, kind, format: kind.line_format(shape[shape.len() - 1]), layout, info }
    }

    /// The bytes of the blocks that hold the `elements` with these numbers.
    fn blocks_of(&self, elements: Range<usize>) -> Range<u64> {
        let bytes = self.kind.bytes_of(elements);
        self.offset + bytes.start as u64..self.offset + bytes.end as u64
    }
}

impl Source for Blocks {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn lines(&self) -> Option<&dyn StoredLines> {
        (!self.info.shape.contains(&0)).then_some(self)
    }

    fn read(&self, region: &Region, mut into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        if region.is_empty() {
            return Ok(0);
        }
        let layout = self.layout.slice(region);
        let element_at = |byte: u64| byte as usize / size_of::<f32>();
        let list = |name: &mut dyn FnMut(Range<u64>)| {
            Spans::of(&layout).list(&mut |span| {
                name(self.blocks_of(element_at(span.start)..element_at(span.end)))
            });
        };
        let mut total = 0;
        self.file.read_ranges(Ranges { list: &list, are_scattered: false }, &mut |fetch| {
            total = read_runs::<f32>(&layout, &mut into, workspace, |start, values, workspace| {
                let range = self.blocks_of(start..start + values.len());
                let blocks = &mut workspace[..(range.end - range.start) as usize];
                fetch(range.start, blocks)?;
                self.kind.decode(blocks, start % self.kind.len, values);
                Ok(blocks.len() as u64)
            })?;
            Ok(())
        })?;
        Ok(total)
    }
}

impl StoredLines for Blocks {
    fn format(&self) -> &LineFormat {
        &self.format
    }

    fn block_type(&self) -> Option<&'static BlockType> {
        Some(self.kind)
    }

    fn bytes(&self, count: usize) -> usize {
        self.kind.bytes_of(0..count * self.format.len).len()
    }

    fn workspace_bytes(&self) -> Option<usize> {
        Some(0)
    }

    fn read_lines(&self, lines: Range<usize>, into: &mut [u8], _: &mut [u8]) -> Result<u64> {
        let bytes = &mut into[..self.bytes(lines.len())];
        self.file.read_at(self.offset + self.bytes(lines.start) as u64, bytes)?;
        Ok(bytes.len() as u64)
    }

    fn decoder<'a>(&'a self, lines: Range<usize>, bytes: &'a [u8]) -> Box<dyn Encoded + 'a> {
        Box::new(ggml::Blocks::new(
            self.kind,
            self.format.clone(),
            &bytes[..self.bytes(lines.len())],
        ))
    }
}

/// A tensor's blocks in memory.
pub struct LoadedBlocks {
    blocks: ggml::Blocks<Allocation>,
    layout: Layout,
    info: ArrayInfo,
}

impl LoadedBlocks {
    /// All of `source`, if it is blocks in a file.
    pub fn of(source: &dyn Source) -> Result<Option<Self>> {
        let Some(lines) = source.lines() else { return Ok(None) };
        let Some(kind) = lines.block_type() else { return Ok(None) };
        let ArrayInfo { ref shape, encoded_millibytes, .. } = *source.info();
        let count = shape.iter().product::<usize>() / lines.format().len;
        let mut bytes = Allocation::new(lines.bytes(count))?;
        lines.read_lines(0..count, &mut bytes, &mut [])?;
        let layout = Layout::row_major(DType::F32, shape);
        let info =
            ArrayInfo { encoded_millibytes, ..ArrayInfo::strided(layout.clone(), Medium::Memory) };
        let blocks = ggml::Blocks::new(kind, lines.format().clone(), bytes).lasting();
        Ok(Some(Self { blocks, layout, info }))
    }
}

impl Source for LoadedBlocks {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn backing(&self) -> Option<Backing<'_>> {
        Some(Backing::Encoded(&self.blocks))
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        Backing::Encoded(&self.blocks).read(self.layout.slice(region), into, workspace)
    }
}
