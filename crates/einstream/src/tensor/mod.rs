//! Lazy tensors: handles to the nodes of a graph that is computed on demand.

mod dimensions;
pub(crate) mod file;
pub(crate) mod math;
pub(crate) mod sources;
mod views;

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;

use einstream_plan::{Graph, Node, NodeId};
use einstream_store::{Backing, Source};
use einstream_tensor::{Dims, Layout, format_shape, printable};

use crate::{DType, Einsum, Element, Error, Location, Result};
use file::InFile;

/// An array in a file or in memory, or one that is still to be computed from such.
///
/// Operations check shapes and types at once, but compute nothing. [`Einsum::from`] takes a tensor
/// on to a plan, in which its element-wise work and reductions are fused. Cloning is cheap. The
/// lifetime is that of any memory that the tensor borrows.
///
/// A job reads one version of each array in a file: the present one, or the one that was opened if its
/// file has since been replaced by a rename. It fails if the array changes while it runs.
///
/// ```
/// use einstream::Tensor;
///
/// let a = Tensor::from_slice(&[1.0, -2.0, 3.0, -4.5], &[2, 2])?;
/// let weights = Tensor::from_slice(&[2.0, 0.5], &[2])?;
/// let total = (&a.matmul(&a)?.abs() * &weights)?.sum(&[0, 1])?;
/// assert_eq!(total.to_vec::<f64>()?, [41.625]);
/// # Ok::<(), einstream::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor<'a>(Arc<Inner<'a>>);

struct Inner<'a> {
    node: Node,
    arguments: Vec<Tensor<'a>>,
    stored: Option<Stored<'a>>,
    /// Whether any of its sources is in a file.
    reads_files: bool,
}

struct Stored<'a> {
    source: Box<dyn Source + 'a>,
    file: Option<Box<InFile>>,
}

/// A chain of a million additions must not be dropped by recursion.
impl Drop for Inner<'_> {
    fn drop(&mut self) {
        while let Some(argument) = self.arguments.pop() {
            if let Some(mut inner) = Arc::into_inner(argument.0) {
                self.arguments.append(&mut inner.arguments);
            }
        }
    }
}

impl<'a> Tensor<'a> {
    pub(crate) fn new(node: Node, arguments: Vec<Self>) -> Self {
        let reads_files = arguments.iter().any(|argument| argument.0.reads_files);
        Self(Arc::new(Inner { node, arguments, stored: None, reads_files }))
    }

    pub(crate) fn node(&self) -> &Node {
        &self.0.node
    }

    pub(crate) fn source(&self) -> Option<&dyn Source> {
        self.0.stored.as_ref().map(|stored| &*stored.source as &dyn Source)
    }

    pub(crate) fn file(&self) -> Option<&InFile> {
        self.0.stored.as_ref()?.file.as_deref()
    }

    /// Whether it is a source whose values are computed on demand.
    pub(crate) fn is_function(&self) -> bool {
        let is_held =
            |source: &dyn Source| source.backing().is_some() || source.quantized().is_some();
        self.file().is_none() && self.source().is_some_and(|source| !is_held(source))
    }

    /// The elements in double precision.
    pub(crate) fn widened(&self) -> Self {
        self.astype(DType::promote([self.dtype(), DType::F64]))
    }

    pub(crate) fn arguments(&self) -> &[Self] {
        &self.0.arguments
    }

    /// `error`, said to be about this tensor if it is about its values and it has a location.
    pub(crate) fn blamed(&self, error: Error) -> Error {
        let is_about_it = error.kind() == crate::ErrorKind::Request;
        self.location().filter(|_| is_about_it).into_iter().fold(error, Error::within)
    }

    /// How it is quantized, if it is a quantized tensor in a file or in memory.
    pub fn quantization(&self) -> Option<crate::Quantization> {
        Some(crate::Quantization::of(self.source()?.quantized()?.descriptor()))
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.node().shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.node().dtype
    }

    /// The shape of the chunks in which it is stored, if it is stored in chunks.
    pub fn chunks(&self) -> Option<&[usize]> {
        self.source()?.info().chunks.as_deref()
    }

    /// Where it is stored, if it is an array in a file.
    pub fn location(&self) -> Option<&Location> {
        self.file().map(|file| &file.location)
    }

    /// The same for any working folder.
    #[doc(hidden)]
    pub fn absolute_location(&self) -> Option<&Location> {
        self.file().map(|file| &file.absolute)
    }

    /// Whether it was opened with [`open_raw`](Self::open_raw).
    #[doc(hidden)]
    pub fn is_raw(&self) -> bool {
        self.file().is_some_and(|file| file.is_raw)
    }

    /// The elements as they lie in memory, if they are there, of type `T`, and without gaps in
    /// row-major or column-major order.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        let (bytes, layout) = self.memory().filter(|_| self.dtype() == T::DTYPE)?;
        let len = self.shape().iter().product::<usize>() * size_of::<T>();
        let is_dense = len == 0
            || (layout.run_bytes() == len && {
                let moving: Dims<usize> =
                    layout.order().into_iter().filter(|&axis| layout.shape[axis] > 1).collect();
                moving.is_sorted() || moving.iter().rev().is_sorted()
            });
        bytemuck::try_cast_slice(
            bytes.get(layout.offset..layout.offset + len).filter(|_| is_dense)?,
        )
        .ok()
    }

    /// Computes or reads all the elements, converted to `T`, in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let len = einstream_tensor::checked_bytes(T::DTYPE, self.shape())? / size_of::<T>();
        let mut elements = Vec::new();
        elements.try_reserve_exact(len).map_err(|_| {
            Error::new(
                crate::ErrorKind::Memory,
                format!("{len} elements do not fit in memory; take a slice"),
            )
        })?;
        elements.resize(len, T::zeroed());
        Einsum::from(self).write_into(&mut elements)?;
        Ok(elements)
    }

    /// Its bytes and their layout, if it is an array in memory.
    #[doc(hidden)]
    pub fn memory(&self) -> Option<(&[u8], &Layout)> {
        let source = self.source()?;
        match source.backing()? {
            Backing::Memory(bytes) => Some((bytes, source.info().layout.as_ref()?)),
            _ => None,
        }
    }

    /// Whether computing it reads any of the memory at `addresses`.
    #[doc(hidden)]
    pub fn reads(&self, addresses: std::ops::Range<*const u8>) -> bool {
        let ranges =
            self.graph().1.into_iter().filter_map(|source| Some(source.memory()?.0.as_ptr_range()));
        ranges
            .into_iter()
            .any(|range| range.start.max(addresses.start) < range.end.min(addresses.end))
    }

    /// Works out a value for this tensor from those of its arguments, and so on down. `visit` meets each
    /// tensor once, after its arguments. It does not recurse: a chain may have a million links.
    fn try_fold<'t, T: Clone, E>(
        &'t self,
        mut visit: impl FnMut(&'t Self, Dims<T>) -> std::result::Result<T, E>,
    ) -> std::result::Result<T, E> {
        // Only a tensor with several handles can be met twice.
        let mut shared: HashMap<*const Inner<'a>, T> = HashMap::new();
        let mut parents = Vec::new();
        let mut tensor = self;
        let mut values = Dims::new();
        loop {
            if let Some(next) = tensor.0.arguments.get(values.len()) {
                match shared.get(&Arc::as_ptr(&next.0)) {
                    Some(known) => values.push(known.clone()),
                    None => parents
                        .push((std::mem::replace(&mut tensor, next), std::mem::take(&mut values))),
                }
                continue;
            }
            let is_shared = Arc::strong_count(&tensor.0) > 1;
            let value = visit(tensor, values)?;
            let Some(parent) = parents.pop() else { return Ok(value) };
            if is_shared {
                shared.insert(Arc::as_ptr(&tensor.0), value.clone());
            }
            (tensor, values) = parent;
            values.push(value);
        }
    }

    /// The graph that ends in this tensor, and its sources by number.
    pub(crate) fn graph(&self) -> (Graph, Vec<Self>) {
        let mut graph = Graph::default();
        let mut sources = Vec::new();
        let Ok(_) = self.try_fold(|tensor, arguments| {
            Ok::<NodeId, Infallible>(match tensor.source() {
                Some(source) => {
                    sources.push(tensor.clone());
                    graph.add_source(source.info())
                }
                None => graph.add(tensor.node().clone(), arguments),
            })
        });
        (graph, sources)
    }
}

impl<'a> From<&Tensor<'a>> for Tensor<'a> {
    fn from(tensor: &Tensor<'a>) -> Self {
        tensor.clone()
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor(shape={}, dtype={}", format_shape(self.shape()), self.dtype())?;
        if let Some(chunks) = self.chunks() {
            write!(f, ", chunks={}", format_shape(chunks))?;
        }
        match (self.location(), self.source()) {
            (Some(location), _) => write!(f, ", location='{}')", printable(location.to_string())),
            (None, None) => f.write_str(", lazy)"),
            (None, Some(_)) => {
                f.write_str(if self.memory().is_some() { ", in memory)" } else { ", on demand)" })
            }
        }
    }
}
