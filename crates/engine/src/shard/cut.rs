//! A job's shards, as tensors.

use einstream_plan::{Cut, Function, Interrupt, Node, NodeKind, Space};
use einstream_tensor::{Binary, DType, Dims, Reduction, Region};

use einstream_tensor::Result;

use crate::{Computation, Tensor};

/// An order of more operands than this is costly to find, so all shards get the cut's.
const MAX_REORDERED: usize = 10;

/// A result, cut.
pub struct Shares<'a> {
    result: Tensor<'a>,
    /// The result's indices.
    output: Dims<usize>,
    cut: Cut,
}

/// The argument that `tensor` is linear in, and that the way to its sum goes through.
fn linear_argument<'t, 'a>(tensor: &'t Tensor<'a>) -> Option<(usize, &'t Tensor<'a>)> {
    let is_number = |own: &Tensor<'_>| matches!(own.node().kind, NodeKind::Constant(_));
    let at = match (&tensor.node().kind, tensor.arguments()) {
        (NodeKind::Map(Function::Cast), _) if !tensor.dtype().is_exact() => 0,
        (NodeKind::Map(Function::Binary(Binary::Multiply)), [a, _]) if is_number(a) => 1,
        (NodeKind::Map(Function::Binary(Binary::Multiply | Binary::Divide)), [_, b])
            if is_number(b) =>
        {
            0
        }
        (NodeKind::Map(Function::Binary(Binary::Add)), _) => 0,
        _ => return None,
    };
    Some((at, &tensor.arguments()[at])).filter(|own| own.1.shape() == tensor.shape())
}

/// The extents of the indices of a sum, the index on each axis of each argument, and the result's.
type SumIndices = (Vec<usize>, Vec<Dims<usize>>, Dims<usize>);

fn indices_of(sum: &Tensor<'_>) -> Option<SumIndices> {
    match &sum.node().kind {
        NodeKind::Contract(own, _) => {
            Some((own.extents.clone(), own.inputs.clone(), own.output.clone()))
        }
        NodeKind::Reduce(Reduction::Sum, axes) => {
            let (shape, all) = (sum.arguments()[0].shape(), 0..sum.arguments()[0].shape().len());
            Some((
                shape.into(),
                vec![all.clone().collect()],
                all.filter(|axis| !axes.contains(axis)).collect(),
            ))
        }
        _ => None,
    }
}

impl<'a> Shares<'a> {
    /// Cuts `result`, which is stored in `chunks`, into `count` shards.
    pub fn new(
        result: &Computation<'a>,
        chunks: &[usize],
        count: usize,
        interrupt: &Interrupt,
    ) -> Self {
        let result = &Tensor::from_computation(result);
        let way = std::iter::successors(Some(result), |own| Some(linear_argument(own)?.1));
        let sum = way.last().unwrap_or(result);
        let known = indices_of(sum);
        let can_slice_sum = known.is_some();
        let (extents, inputs, output) = known
            .unwrap_or_else(|| (result.shape().into(), Vec::new(), (0..chunks.len()).collect()));
        let arguments = || sum.arguments().iter().zip(&inputs);
        let mut space = Space {
            chunks: extents.iter().map(|&extent| extent.max(1)).collect(),
            extents,
            output: output.clone(),
            operands: Vec::new(),
            element_bytes: result.dtype().size(),
        };
        for (argument, indices) in arguments() {
            let mut own = Dims::new();
            for (axis, &index) in
                indices.iter().enumerate().filter(|own| argument.shape()[own.0] > 1)
            {
                own.extend((!own.contains(&index)).then_some(index));
                space.chunks[index] = space.chunks[index]
                    .min(argument.chunks().map_or(usize::MAX, |chunks| chunks[axis]));
            }
            space.operands.push(own);
        }
        output.iter().zip(chunks).for_each(|(&index, &chunk)| space.chunks[index] = chunk);
        let sparse: Vec<_> = arguments()
            .filter_map(|(own, indices)| {
                Some((
                    own.array().map(|array| array.source()).filter(|own| own.info().is_sparse())?,
                    indices,
                ))
            })
            .collect();
        let is_zero = |point: &[usize]| {
            sparse.iter().any(|(source, indices)| {
                let start: Dims<usize> = indices
                    .iter()
                    .zip(&source.info().shape)
                    .map(|(&index, extent)| point[index].min(extent - 1))
                    .collect();
                source.is_zero(&Region { shape: Dims::from_elem(1, start.len()), start })
            })
        };
        let cut = space.cut(
            count,
            can_slice_sum,
            (!sparse.is_empty()).then_some(&is_zero),
            crate::cache::order,
            interrupt,
        );
        Self { result: result.clone(), output, cut }
    }

    /// The box of the result that a shard computes, or adds to; `None` if it has nothing to do.
    pub fn block(&self, shard: usize) -> Option<Region> {
        let own = self.cut.boxes[shard].as_ref()?;
        let (start, shape) =
            self.output.iter().map(|&index| (own.start[index], own.shape[index])).unzip();
        Some(Region { start, shape })
    }

    /// What a shard computes. A partial sum is kept in `sum_type`.
    pub fn part(
        &self,
        shard: usize,
        sum_type: DType,
        stored: Option<DType>,
    ) -> Result<Option<Computation<'a>>> {
        Ok(self
            .tensor_part(shard, sum_type)?
            .map(|part| part.astype(stored.unwrap_or(part.dtype())).computation()))
    }
    /// Whether each shard gives a partial sum.
    pub fn slices_sum(&self) -> bool {
        self.cut.slices_sum
    }
    /// By shard: its box of the job's indices.
    pub fn boxes(&self) -> &[Option<Region>] {
        &self.cut.boxes
    }
    fn tensor_part(&self, shard: usize, sum_type: DType) -> Result<Option<Tensor<'a>>> {
        let Some((own, block)) = self.cut.boxes[shard].as_ref().zip(self.block(shard)) else {
            return Ok(None);
        };
        if self.cut.slices_sum {
            return Ok(Some(self.partial(&self.result, own, shard == 0)?.astype(sum_type)));
        }
        (0..block.shape.len())
            .try_fold(self.result.clone(), |part, axis| {
                part.slice(axis, block.start[axis]..block.end(axis), 1)
            })
            .map(Some)
    }

    /// `tensor` with its sum running over `region` only. What is added to it goes with the first.
    fn partial(&self, tensor: &Tensor<'a>, region: &Region, is_first: bool) -> Result<Tensor<'a>> {
        let (mut node, mut arguments): (Node, _) =
            (tensor.node().clone(), tensor.arguments().to_vec());
        if let Some((at, argument)) = linear_argument(tensor) {
            arguments[at] = self.partial(argument, region, is_first)?;
            let is_left_out = match node.kind {
                // Only the whole is rounded to a narrow type.
                NodeKind::Map(Function::Cast)
                    if node.dtype.is_complex() || !argument.dtype().is_complex() =>
                {
                    let is_same_kind = node.dtype.is_complex() == argument.dtype().is_complex();
                    if argument.dtype().is_exact() || !is_same_kind {
                        let wide = DType::promote([node.dtype, DType::F64]);
                        arguments[at] = arguments[at].astype(wide);
                    }
                    true
                }
                NodeKind::Map(Function::Binary(Binary::Add)) => !is_first,
                _ => false,
            };
            return Ok(if is_left_out {
                arguments.swap_remove(at)
            } else {
                Tensor::new(node, arguments)
            });
        }
        for (argument, indices) in
            arguments.iter_mut().zip(indices_of(tensor).unwrap_or_default().1)
        {
            for (axis, index) in indices.into_iter().enumerate() {
                if argument.shape()[axis] > 1 {
                    *argument = argument.slice(axis, region.start[index]..region.end(index), 1)?;
                }
            }
        }
        if let NodeKind::Contract(subscripts, path) = &mut node.kind {
            subscripts.extents = region.shape.to_vec();
            *path =
                path.take().or((arguments.len() > MAX_REORDERED).then(|| self.cut.path.clone()));
        }
        Ok(Tensor::new(node, arguments))
    }
}
