//! Lazy tensors, with which a front end builds a computation one operation at a time.
//!
//! A tensor is a handle to one node, which holds handles to its arguments. So tensors share what they
//! have in common, and building one costs the same however large the graph below it is.
//! [`Tensor::computation`] lays the nodes out as the flat graph that the planner takes.

mod chunks;
mod dimensions;
mod functions;
mod gradient;
mod joining;
mod math;
mod operand;
mod pattern;
mod reshaping;
mod statistics;
mod summaries;
mod views;
mod walk;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use einstream_plan::Node;
use einstream_store::{Location, Source};
use einstream_tensor::{
    DType, Dims, Element, Error, Layout, Result, checked_bytes, format_shape, printable,
};

use crate::array::Array;

pub(crate) use math::check_conversion;
pub use operand::{Number, Operand};
pub use pattern::{is_pattern, matching};
pub use statistics::Nan;

/// An array, or an operation on other tensors that is not computed yet. Cloning is cheap.
///
/// The lifetime is that of any memory that it borrows. `einstream::Tensor` is its public face, and
/// has the user's documentation.
#[derive(Clone)]
pub struct Tensor<'a>(Arc<Inner<'a>>);

struct Inner<'a> {
    node: Node,
    arguments: Vec<Tensor<'a>>,
    /// The values, if the node is a source.
    array: Option<Array<'a>>,
    /// Whether any array at or below this node is in a file.
    reads_files: bool,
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

impl<'a> From<Array<'a>> for Tensor<'a> {
    fn from(array: Array<'a>) -> Self {
        let node = Node { dtype: array.dtype(), ..Node::source(array.info()) };
        let reads_files = array.leaves().any(|leaf| leaf.file().is_some());
        Self(Arc::new(Inner { node, arguments: Vec::new(), array: Some(array), reads_files }))
    }
}

impl<'a> Tensor<'a> {
    /// The array at `location`. Reads none of its data.
    pub fn open(location: &Location) -> Result<Self> {
        Ok(Array::open(location, false)?.into())
    }

    /// The elements that `layout` describes within `bytes`, used where they lie.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'a, layout: Layout) -> Result<Self> {
        Ok(Array::from_bytes(bytes, layout)?.into())
    }

    /// `elements` in row-major order.
    pub fn from_vec<T: Element>(elements: Vec<T>, shape: &[usize]) -> Result<Self> {
        let layout = dense_layout::<T>(elements.len(), shape)?;
        Self::from_bytes(OwnedElements(elements), layout)
    }

    /// The array that `source` reads.
    pub fn from_source(source: impl Source + 'a) -> Self {
        Array::from_source(source).into()
    }

    pub(crate) fn new(node: Node, arguments: Vec<Self>) -> Self {
        let reads_files = arguments.iter().any(|argument| argument.0.reads_files);
        Self(Arc::new(Inner { node, arguments, array: None, reads_files }))
    }

    /// The tensor that is `node` of this one alone.
    fn under(&self, node: Node) -> Self {
        Self::new(node, vec![self.clone()])
    }

    /// The same, or this tensor itself where the operation needs no node.
    fn under_any(&self, node: Option<Node>) -> Self {
        match node {
            Some(node) => self.under(node),
            None => self.clone(),
        }
    }

    pub(crate) fn node(&self) -> &Node {
        &self.0.node
    }

    pub(crate) fn arguments(&self) -> &[Self] {
        &self.0.arguments
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.node().shape
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.node().dtype
    }

    /// The array that it is, unless it is still to be computed.
    pub fn array(&self) -> Option<&Array<'a>> {
        self.0.array.as_ref()
    }

    /// The shape of the chunks in which it is stored, if it is stored in chunks.
    pub fn chunks(&self) -> Option<&[usize]> {
        self.array()?.info().chunks.as_deref()
    }

    /// Where it is stored, if it is an array in a file.
    pub fn location(&self) -> Option<&Location> {
        self.array()?.location()
    }

    /// Its bytes and their layout, if it is an array in memory.
    pub fn memory(&self) -> Option<(&[u8], &Layout)> {
        self.array()?.memory()
    }

    /// The elements as they lie in memory, if they are there, of type `T`, and without gaps in
    /// row-major or column-major order.
    pub fn as_slice<T: Element>(&self) -> Option<&[T]> {
        let (bytes, layout) = self.memory().filter(|_| self.dtype() == T::DTYPE)?;
        let len_bytes = self.shape().iter().product::<usize>() * size_of::<T>();
        let order = layout.order().into_iter();
        let long_axes: Dims<usize> = order.filter(|&axis| layout.shape[axis] > 1).collect();
        let is_in_order = long_axes.is_sorted() || long_axes.iter().rev().is_sorted();
        let is_dense = len_bytes == 0 || (layout.run_bytes() == len_bytes && is_in_order);
        if !is_dense {
            return None;
        }
        bytemuck::try_cast_slice(bytes.get(layout.offset..layout.offset + len_bytes)?).ok()
    }

    /// Whether computing it reads any of the memory at `addresses`.
    pub fn reads(&self, addresses: Range<*const u8>) -> bool {
        self.computation().leaves().filter_map(Array::memory).any(|(bytes, _)| {
            let held = bytes.as_ptr_range();
            held.start.max(addresses.start) < held.end.min(addresses.end)
        })
    }

    /// `error`, said to be about this tensor if it is about its values and it has a location.
    pub(crate) fn blamed(&self, error: Error) -> Error {
        match self.array() {
            Some(array) => array.blamed(error),
            None => error,
        }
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
        let Some(array) = self.array() else { return f.write_str(", lazy)") };
        match array.location() {
            Some(location) => write!(f, ", location='{}')", printable(location.to_string())),
            None if array.joined().is_some() => {
                write!(f, ", joined from {} arrays)", array.leaves().count())
            }
            None if array.memory().is_some() => f.write_str(", in memory)"),
            None => f.write_str(", on demand)"),
        }
    }
}

/// The row-major layout of `len` elements as `shape`, or an error if the numbers differ.
pub fn dense_layout<T: Element>(len: usize, shape: &[usize]) -> Result<Layout> {
    let needed = checked_bytes(T::DTYPE, shape)? / size_of::<T>();
    if needed != len {
        let shape = format_shape(shape);
        let refusal = format!("shape {shape} has {needed} elements, but {len} were given");
        return Err(Error::request(refusal));
    }
    Ok(Layout::row_major(T::DTYPE, shape))
}

struct OwnedElements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for OwnedElements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}
