//! Arrays whose elements lie at fixed strides, in a file or in memory.

use einstream_tensor::{
    ArrayInfo, DType, Encoded, Layout, Medium, Region, Result, SIEVE_BYTES, View, ViewMut,
    checked_bytes,
};

use crate::raw::RawFile;
use crate::staging::Staging;
use crate::writeback::Writeback;
use crate::{Seal, Sink, Source};

/// What an array's strides point into.
#[derive(Clone, Copy)]
pub enum Backing<'a> {
    /// Memory.
    Memory(&'a [u8]),
    /// A file, and whether its numbers are big-endian.
    File(&'a RawFile, bool),
    /// Codes in memory.
    Encoded(&'a dyn Encoded),
}

impl Backing<'_> {
    /// Copies out the elements that `layout` describes. Returns the bytes read from files.
    pub(crate) fn read(
        self,
        layout: Layout,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        match self {
            Self::Memory(bytes) => {
                into.copy_from(&View { bytes, layout });
                Ok(0)
            }
            Self::Encoded(encoded) => {
                match layout.dtype {
                    DType::F32 => {
                        decode(&layout, into, |start, run| encoded.decode_f32(start, run))
                    }
                    _ => decode(&layout, into, |start, run| encoded.decode_f64(start, run)),
                }
                Ok(0)
            }
            Self::File(file, is_big_endian) => {
                let bytes = file.read_box(&layout, &mut into, workspace)?;
                if is_big_endian {
                    into.swap_bytes();
                }
                Ok(bytes)
            }
        }
    }
}

/// Fills `into` with the elements that `layout` describes, of which `run` gives any neighbours.
fn decode<T: bytemuck::Pod>(layout: &Layout, into: ViewMut<'_>, run: impl Fn(usize, &mut [T])) {
    let (size, mut buffer) = (size_of::<T>(), [T::zeroed(); 512]);
    layout.for_each_run(&into.layout, |from, to, len| {
        for (part, start) in
            into.bytes[to..to + len].chunks_mut(512 * size).zip((from / size..).step_by(512))
        {
            let values = &mut buffer[..part.len() / size];
            run(start, values);
            part.copy_from_slice(bytemuck::cast_slice(values));
        }
    });
}

/// What planning needs to know of an array at `layout` in a file.
pub fn file_info(layout: Layout) -> ArrayInfo {
    let info = ArrayInfo::strided(layout, Medium::Plain);
    ArrayInfo { workspace_bytes: SIEVE_BYTES.min(info.bytes() as usize), ..info }
}

/// An array at fixed strides in a file.
pub struct Contiguous {
    file: RawFile,
    layout: Layout,
    info: ArrayInfo,
    is_big_endian: bool,
}

impl Contiguous {
    /// Checks that the file holds all of `layout`, whose strides must not be negative.
    pub fn new(file: RawFile, layout: Layout, is_big_endian: bool) -> Result<Self> {
        let bytes = checked_bytes(layout.dtype, &layout.shape)
            .map_err(|error| error.within(file.path().display()))?;
        let reach = layout.reach().map_or(usize::MAX, |reach| reach.len());
        file.require(layout.offset.saturating_add(if bytes == 0 { 0 } else { reach }) as u64)?;
        Ok(Self { file, info: file_info(layout.clone()), layout, is_big_endian })
    }
}

impl Source for Contiguous {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn backing(&self) -> Option<Backing<'_>> {
        Some(Backing::File(&self.file, self.is_big_endian))
    }

    fn read(&self, region: &Region, into: ViewMut<'_>, workspace: &mut [u8]) -> Result<u64> {
        Backing::File(&self.file, self.is_big_endian).read(
            self.layout.slice(region),
            into,
            workspace,
        )
    }
}

/// An array being written in one piece into a file whose metadata is complete.
pub struct ContiguousSink {
    staging: Staging,
    layout: Layout,
    info: ArrayInfo,
    starts_as_zeros: bool,
    writeback: Writeback,
}

impl ContiguousSink {
    pub fn begin(staging: Staging, layout: Layout, starts_as_zeros: bool) -> Result<Box<dyn Sink>> {
        let bytes = checked_bytes(layout.dtype, &layout.shape)?;
        staging.file().reserve((layout.offset + bytes) as u64)?;
        let (writeback, info) =
            (Writeback::new(staging.file().file(), bytes), file_info(layout.clone()));
        Ok(Box::new(Self { staging, layout, info, starts_as_zeros, writeback }))
    }
}

impl Sink for ContiguousSink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn starts_as_zeros(&self) -> bool {
        self.starts_as_zeros
    }

    fn write(&self, region: &Region, data: &View<'_>, workspace: &mut [u8]) -> Result<u64> {
        let layout = self.layout.slice(region);
        let bytes = self.staging.file().write_box(&layout, data, workspace)?;
        self.writeback.written(&self.layout, region);
        Ok(bytes)
    }

    fn read_back(
        &self,
        region: &Region,
        mut into: ViewMut<'_>,
        workspace: &mut [u8],
    ) -> Result<u64> {
        self.staging.file().read_box(&self.layout.slice(region), &mut into, workspace)
    }

    fn commit(self: Box<Self>, seal: Seal<'_>) -> Result<()> {
        self.staging.commit(seal)
    }
}
