//! Positioned reads and writes of strided boxes in a file.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use einstream_tensor::{Dims, Error, ErrorKind, Layout, Region, Result, View, ViewMut};

use crate::origin::Origin;
use crate::os;

/// A run this long is moved with a system call of its own, even if it could share one.
const LONG_RUN_BYTES: usize = 16 << 10;

/// An open file, with the path that messages call it by.
#[derive(Clone, Debug)]
pub struct RawFile {
    file: Arc<File>,
    path: PathBuf,
    len: u64,
    /// How it was before anything was read, if it is an input.
    seen: Option<Arc<Metadata>>,
}

impl RawFile {
    /// Opens a file to read.
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::NotFound if path.to_string_lossy().contains("://") => Error::new(
                ErrorKind::NotFound,
                format!("{} is a URL; download it or mount it first", path.display()),
            ),
            io::ErrorKind::NotFound => {
                Error::new(ErrorKind::NotFound, format!("there is no file {}", path.display()))
            }
            io::ErrorKind::NotADirectory => Error::new(
                ErrorKind::NotFound,
                format!(
                    "there is no file {}; an array in a file is named like a.h5:/A",
                    path.display()
                ),
            ),
            _ => Error::io(ErrorKind::Input, "open", path, &cause),
        };
        // Asked before opening, which would wait for ever on a pipe.
        let metadata = path.metadata().map_err(failed)?;
        if !metadata.is_file() {
            let what = if metadata.is_dir() { "a folder" } else { "a pipe or a device" };
            return Err(Error::input(format!(
                "{} is {what}, not a file of arrays",
                path.display()
            )));
        }
        let file = File::open(path).map_err(failed)?;
        // Another file may have taken the name meanwhile.
        let seen = file.metadata().map_err(failed)?;
        Ok(Self {
            file: Arc::new(file),
            path: path.into(),
            len: seen.len(),
            seen: Some(seen.into()),
        })
    }

    pub fn new(file: File, path: &Path, len: u64) -> Self {
        Self { file: Arc::new(file), path: path.into(), len, seen: None }
    }

    /// The file as it was opened, if it is an input.
    pub fn origin(&self) -> Option<Origin> {
        Some(Origin::of_file(&self.path, &self.file, self.seen.as_ref()?))
    }

    /// When it was last written, before it was opened as an input.
    pub fn last_written(&self) -> Option<std::time::SystemTime> {
        self.seen.as_ref()?.modified().ok()
    }

    /// A buffered stream from `offset` on. Any number of them can be read at once.
    pub fn stream(&self, offset: u64) -> io::BufReader<Stream> {
        io::BufReader::new(Stream { file: Arc::clone(&self.file), position: offset, len: self.len })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The length when it was opened.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// An error unless the file reaches to byte `end`.
    pub fn require(&self, end: u64) -> Result<()> {
        if end <= self.len {
            return Ok(());
        }
        let (path, len) = (self.path.display(), self.len);
        Err(Error::input(format!(
            "{path} is truncated: it has {len} bytes, but its data runs to byte {end}"
        )))
    }

    /// Whether the bytes at `offset` are `magic`.
    pub fn has_magic(&self, offset: u64, magic: &[u8]) -> bool {
        self.read_vec(offset, magic.len() as u64).is_ok_and(|found| found == magic)
    }

    /// Reads a piece of metadata.
    pub fn read_vec(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        self.require(offset.saturating_add(len))?;
        let mut bytes = vec![0; len as usize];
        self.read_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    pub fn read_at(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        os::read_exact_at(&self.file, into, offset).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => Error::new(
                ErrorKind::Io,
                format!("{} was truncated while it was being read", self.path.display()),
            ),
            _ => Error::io(ErrorKind::Io, "read", &self.path, &cause),
        })
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        os::write_all_at(&self.file, bytes, offset)
            .map_err(|cause| Error::io(ErrorKind::Io, "write", &self.path, &cause))
    }

    /// Reads the elements that `layout` places in the file. Returns the bytes read.
    pub fn read_box(
        &self,
        layout: &Layout,
        into: &mut ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        if layout.shape.contains(&0) {
            return Ok(0);
        }
        let (slower, span) = layout.spans();
        let (mut total, mut is_announced) = (0, slower.is_empty());
        let mut read = |offset: usize, into: &mut [u8]| {
            total += into.len() as u64;
            if !is_announced {
                if os::read_if_cached(&self.file, into, offset as u64) {
                    return Ok(());
                }
                is_announced = true;
                self.announce(layout, &slower, span);
            }
            self.read_at(offset as u64, into)
        };
        if shared_run(layout, &into.layout) >= span.min(LONG_RUN_BYTES).min(workspace.len()) {
            layout.try_for_each_run(&into.layout, |offset, to, len| {
                read(offset, &mut into.bytes[to..to + len])
            })?;
            return Ok(total);
        }
        for piece in
            Region::whole(&layout.shape).pieces(&piece_shape(layout, span.min(workspace.len())))
        {
            let mut layout = layout.slice(&piece);
            let reach = layout.reach().unwrap_or_default();
            let bytes = &mut workspace[..reach.len()];
            read(layout.offset.wrapping_add_signed(reach.start), bytes)?;
            layout.offset = reach.start.unsigned_abs();
            into.slice(&piece).copy_from(&View { bytes, layout });
        }
        Ok(total)
    }

    /// Asks the disk for all of a box's spans at once: one at a time, each would wait its turn.
    /// Short spans are widened, because the next box is usually beside this one.
    fn announce(&self, layout: &Layout, slower: &[usize], span: usize) {
        const BLOCK: usize = 64 << 10;
        let mut starts = layout.select(slower);
        starts.strides.iter_mut().for_each(|stride| *stride = stride.abs());
        starts.offset = layout.offset.wrapping_add_signed(layout.reach().unwrap_or_default().start);
        let mut pending = 0..0;
        for index in Region::whole(&starts.shape).indices() {
            let start = starts.position(&index);
            let wanted = start / BLOCK * BLOCK..(start + span).next_multiple_of(BLOCK);
            if wanted.start > pending.end || pending.len() >= 16 * BLOCK {
                os::will_need(&self.file, std::mem::replace(&mut pending, wanted.clone()));
            }
            pending.end = wanted.end;
        }
        os::will_need(&self.file, pending);
    }

    /// Writes `data` where `layout` places it in the file. Returns the bytes written.
    pub fn write_box(&self, layout: &Layout, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let (run, whole) = (layout.run_bytes(), Region::whole(&layout.shape));
        if whole.is_empty()
            || shared_run(layout, &data.layout) >= run.min(LONG_RUN_BYTES).min(workspace.len())
        {
            layout.try_for_each_run(&data.layout, |offset, from, len| {
                self.write_at(offset as u64, &data.bytes[from..from + len])
            })?;
        } else {
            for piece in whole.pieces(&piece_shape(layout, run.min(workspace.len()))) {
                let (layout, bytes) =
                    (layout.slice(&piece), &mut workspace[..piece.len() * layout.dtype.size()]);
                ViewMut { bytes, layout: Layout { offset: 0, ..layout.clone() } }
                    .copy_from(&data.slice(&piece));
                self.write_at(layout.offset as u64, bytes)?;
            }
        }
        Ok((whole.len() * layout.dtype.size()) as u64)
    }

    /// Makes the file `len` bytes long, claiming the space now where the file system can.
    pub fn reserve(&self, len: u64) -> Result<()> {
        let grown =
            || if self.file.metadata()?.len() < len { self.file.set_len(len) } else { Ok(()) };
        os::allocate(&self.file, 0, len)
            .and_then(|()| grown())
            .map_err(|cause| Error::io(ErrorKind::Output, "make room for", &self.path, &cause))
    }

    /// The same for `len` bytes at `offset`, which were never written, while others grow the file too.
    pub fn reserve_at(&self, offset: u64, len: u64) -> Result<()> {
        os::allocate(&self.file, offset, len)
            .and_then(|()| os::write_all_at(&self.file, &[0], offset + len - 1))
            .map_err(|cause| Error::io(ErrorKind::Io, "write", &self.path, &cause))
    }
}

/// A position in a file, apart from the one that the system keeps.
pub struct Stream {
    file: Arc<File>,
    position: u64,
    len: u64,
}

impl io::Read for Stream {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let count = self.len.saturating_sub(self.position).min(into.len() as u64);
        os::read_exact_at(&self.file, &mut into[..count as usize], self.position)?;
        self.position += count;
        Ok(count as usize)
    }
}

impl io::Seek for Stream {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let position = match to {
            io::SeekFrom::Start(offset) => Some(offset),
            io::SeekFrom::End(offset) => self.len.checked_add_signed(offset),
            io::SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// The bytes in each run that is contiguous in both layouts.
fn shared_run(layout: &Layout, other: &Layout) -> usize {
    layout.try_for_each_run(other, |_, _, len| Err(len)).err().unwrap_or(0)
}

/// The largest box, along the fastest axes, that spans at most `limit` bytes.
fn piece_shape(layout: &Layout, limit: usize) -> Dims<usize> {
    let (mut shape, mut span) = (Dims::from_elem(1, layout.shape.len()), layout.dtype.size());
    for &axis in layout.order().iter().rev() {
        let stride = layout.strides[axis].unsigned_abs();
        shape[axis] = layout.shape[axis].min(limit.saturating_sub(span) / stride.max(1) + 1);
        span += (shape[axis] - 1) * stride;
    }
    shape
}
