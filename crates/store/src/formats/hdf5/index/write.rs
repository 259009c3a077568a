//! Writing a version 1 B-tree over chunks that lie in the file already.

use einstream_tensor::Result;
use rust_hdf5::format::messages::MSG_DATA_LAYOUT;

use crate::bytes::WorkFile;
use crate::commit::StagedFile;
use crate::formats::hdf5::edit::Editor;
use crate::formats::hdf5::objects::invalid;
use crate::formats::hdf5::spool::Slot;

/// The children that a node has room for, in a file that does not say otherwise.
const CHILDREN: usize = 64;

/// A dataset's chunks, by their numbers in the row-major grid, in order.
pub struct Chunks<'a> {
    pub stored: Vec<(usize, Slot)>,
    pub grid: &'a [usize],
    pub shape: &'a [usize],
}

impl Chunks<'_> {
    /// Appends the key before the chunk `at`. The one after the last is a chunk on along every axis.
    fn push_key(&self, at: usize, node: &mut Vec<u8>) {
        let is_beyond = at >= self.stored.len();
        let (number, slot) = self.stored[at.min(self.stored.len() - 1)];
        node.extend(if is_beyond { 0 } else { slot.len }.to_le_bytes());
        node.extend(slot.filter_mask.to_le_bytes());
        for axis in 0..self.grid.len() {
            let position =
                number / self.grid[axis + 1..].iter().product::<usize>() % self.grid[axis];
            let corner = (position + usize::from(is_beyond)) * self.shape[axis];
            node.extend((corner as u64).to_le_bytes());
        }
        // The bytes of an element count as one more axis.
        node.extend(0u64.to_le_bytes());
    }

    /// Writes the tree from `start` on, a level at a time. Returns its root, and where it ends.
    fn write(&self, file: &WorkFile, mut start: u64) -> Result<(u64, u64)> {
        let node_bytes = 24 + (CHILDREN + 1) * (16 + 8 * self.grid.len()) + 8 * CHILDREN;
        let mut children: Vec<u64> = self.stored.iter().map(|(_, slot)| slot.offset).collect();
        let mut level = 0;
        while level == 0 || children.len() > 1 {
            let count = children.len().div_ceil(CHILDREN);
            let nodes: Vec<u64> = (0..count).map(|at| start + (at * node_bytes) as u64).collect();
            let chunks_per_child = CHILDREN.pow(level.into());
            for (at, below) in children.chunks(CHILDREN).enumerate() {
                let mut node = [&b"TREE"[..], &[1, level, below.len() as u8, 0]].concat();
                for sibling in [at.wrapping_sub(1), at + 1] {
                    node.extend(nodes.get(sibling).unwrap_or(&u64::MAX).to_le_bytes());
                }
                for index in 0..=below.len() {
                    self.push_key((at * CHILDREN + index) * chunks_per_child, &mut node);
                    node.extend(below.get(index).into_iter().flat_map(|child| child.to_le_bytes()));
                }
                node.resize(node_bytes, 0);
                file.write_at(nodes[at], &node)?;
            }
            start += (count * node_bytes) as u64;
            children = nodes;
            level += 1;
        }
        Ok((children[0], start))
    }

    /// Indexes the chunks, which end at `end`, as those of the dataset `name`. The file must have
    /// the usual settings.
    pub fn attach(&self, staged: &StagedFile, name: &str, end: u64) -> Result<()> {
        let file = staged.file();
        let (root, end) =
            if self.stored.is_empty() { (u64::MAX, end) } else { self.write(file, end)? };
        let mut editor = Editor::open(staged)?;
        editor.amend(name, MSG_DATA_LAYOUT, |body| match body {
            [3, 2, _, rest @ ..] if rest.len() >= 8 && editor.objects.width() == 8 => {
                rest[..8].copy_from_slice(&root.to_le_bytes());
                Ok(())
            }
            _ => invalid("its layout was not written"),
        })?;
        editor.set_end(end)
    }
}
