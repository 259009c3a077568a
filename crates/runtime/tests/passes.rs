//! Quantizing and copying under a pass's pool.

use std::ops::Range;
use std::sync::Mutex;

use einstream_quant::{Encoder, Format, Input, Per, Quantized, Scheme, Values};
use einstream_runtime::{Elements, Pass, Slab};
use einstream_store::Sink;
use einstream_tensor::{
    ArrayInfo, DType, ErrorKind, Layout, Medium, Region, Result, View, ViewMut,
};

const MIB: usize = 1 << 20;

/// The element of the test's matrix in a row and a column.
fn element(row: usize, column: usize) -> f32 {
    ((row * 7919 + column * 104_729) % 1009) as f32 / 100.0 - 5.0
}

/// Computes a box of that matrix with its axes in `order`.
fn compute(order: &[usize], region: &Region, into: ViewMut<'_>) {
    for index in Region::whole(&region.shape).indices() {
        let mut place = [0; 2];
        for (position, &axis) in order.iter().enumerate() {
            place[axis] = region.start[position] + index[position];
        }
        let bytes = element(place[0], place[1]).to_ne_bytes();
        into.bytes[into.layout.position(&index)..][..bytes.len()].copy_from_slice(&bytes);
    }
}

/// The matrix, read through a slab.
struct Matrix {
    shape: [usize; 2],
    slab: Slab,
    slab_len: usize,
    boxes_computed: usize,
}

impl Matrix {
    fn new(pass: &Pass, shape: [usize; 2]) -> Self {
        let slab_len = pass.pool().limit_bytes() / 4 / size_of::<f32>();
        Self { shape, slab: pass.slab(), slab_len, boxes_computed: 0 }
    }

    fn floats(&mut self, order: &[usize], range: Range<usize>) -> Result<&[f32]> {
        let wanted = Elements { dtype: DType::F32, shape: &self.shape, order, range };
        let bytes = self.slab.read(&wanted, &mut |region, into| {
            self.boxes_computed += 1;
            compute(order, region, into);
            Ok(())
        })?;
        Ok(bytemuck::cast_slice(bytes))
    }
}

impl Input for Matrix {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn dtype(&self) -> DType {
        DType::F32
    }

    fn slab_len(&self) -> usize {
        self.slab_len
    }

    fn read(&mut self, order: &[usize], range: Range<usize>) -> Result<Values<'_>> {
        self.floats(order, range).map(Values::F32)
    }
}

fn scheme(format: Format, per: Per) -> Scheme {
    Scheme { format: Some(format), per: Some(per), ..Scheme::default() }
}

#[test]
fn a_slab_computes_only_what_it_does_not_hold() {
    let pass = Pass::new(MIB, 1);
    let mut matrix = Matrix::new(&pass, [4, 10]);
    let by_rows: Vec<f32> = (0..40).map(|at| element(at / 10, at % 10)).collect();
    assert_eq!(matrix.floats(&[0, 1], 7..33).unwrap(), &by_rows[7..33]);
    assert_eq!(matrix.boxes_computed, 3);
    assert_eq!(matrix.floats(&[0, 1], 9..20).unwrap(), &by_rows[9..20]);
    assert_eq!(matrix.boxes_computed, 3);

    let by_columns: Vec<f32> = (0..40).map(|at| element(at % 4, at / 4)).collect();
    assert_eq!(matrix.floats(&[1, 0], 9..20).unwrap(), &by_columns[9..20]);
    assert_eq!(matrix.floats(&[1, 0], 0..40).unwrap(), by_columns);
    assert_eq!(pass.pool().used_bytes(), 40 * size_of::<f32>());
}

#[test]
fn codes_depend_on_neither_the_budget_nor_the_threads() {
    let shape = [30, 40_000];
    let blocks = Per::Block { len: 32, axis: -1 };
    for scheme in [scheme(Format::Int4, blocks), scheme(Format::Binary, Per::Axis(0))] {
        let roomy = Pass::new(256 * MIB, 1);
        let whole = Quantized::encode(&scheme, &mut Matrix::new(&roomy, shape), &roomy).unwrap();

        let tight = Pass::new(2 * MIB, 64);
        let mut matrix = Matrix::new(&tight, shape);
        let mut codes = Vec::new();
        let mut scales = Vec::new();
        let encoder = Encoder::new(&scheme, &mut matrix, &tight).unwrap();
        let streamed = encoder.stream(&mut matrix, &tight, |_, parts| {
            codes.extend_from_slice(parts.codes);
            scales.extend_from_slice(parts.scales);
            Ok(())
        });
        assert_eq!(streamed.unwrap().error, whole.descriptor().error);
        assert!(codes == whole.parts().codes && scales == whole.parts().scales);

        // More than the slab was counted, and all of it is given back.
        assert!((MIB / 2 + 1..=2 * MIB).contains(&tight.pool().peak_bytes()));
        drop(matrix);
        assert_eq!(tight.pool().used_bytes(), 0);
    }
}

#[test]
fn tables_that_outgrow_the_budget_are_refused() {
    let pass = Pass::new(2 * MIB, 1);
    let mut matrix = Matrix::new(&pass, [200_000, 2]);
    let refusal = Encoder::new(&scheme(Format::Mixed, Per::Axis(0)), &mut matrix, &pass).err();
    assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Memory));
}

struct MemorySink {
    info: ArrayInfo,
    values: Mutex<Vec<f32>>,
}

impl Sink for MemorySink {
    fn info(&self) -> &ArrayInfo {
        &self.info
    }

    fn write(&self, region: &Region, data: &View<'_>, _: &mut [u8]) -> Result<u64> {
        let mut values = self.values.lock().unwrap();
        let layout = Layout::row_major(DType::F32, &self.info.shape).slice(region);
        ViewMut { bytes: bytemuck::cast_slice_mut(&mut values), layout }.copy_from(data);
        Ok(0)
    }
}

#[test]
fn a_copy_holds_one_slab() {
    let info = ArrayInfo::new(DType::F32, &[7, 10], Medium::Plain);
    let sink = MemorySink { info, values: Mutex::new(vec![f32::NAN; 70]) };
    let pass = Pass::new(100, 1);
    let copied = pass.copy_to(&sink, 25, &mut |region, into| {
        compute(&[0, 1], region, into);
        Ok(())
    });
    copied.unwrap();
    let expected: Vec<f32> = (0..70).map(|at| element(at / 10, at % 10)).collect();
    assert_eq!(*sink.values.lock().unwrap(), expected);
    assert_eq!(pass.pool().peak_bytes(), 100);
}
