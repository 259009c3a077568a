//! The Rust API, as its users meet it.

use std::ops::ControlFlow;

use einstream::{
    Complex64, Compression, DType, Einsum, Error, ErrorKind, Order, Tensor, Writer, mib,
};

fn fractions(len: usize) -> Vec<f64> {
    (0..len).map(|i| (i * 37 % 101) as f64 / 8.0 - 5.0).collect()
}

#[test]
fn a_writer_takes_any_boxes_in_any_layout() {
    let folder = tempfile::tempdir().unwrap();
    let values = fractions(30 * 20);
    let writer = |name: &str| Writer::new(folder.path().join(name), DType::F64, &[30, 20]);
    for writer in [
        writer("c.npy"),
        writer("f.npy").order(Order::ColumnMajor),
        writer("plain.h5"),
        writer("chunked.h5").chunks(&[7, 6]),
        writer("gzip.h5").chunks(&[7, 6]).compress(Compression::Gzip),
    ] {
        let mut open = writer.clone().begin().unwrap();
        // Boxes that cut through chunks, out of order, and leaving the last rows alone.
        for (row, column) in
            [(15, 10), (0, 0), (10, 10), (5, 0), (0, 10), (15, 0), (10, 0), (5, 10)]
        {
            let part: Vec<f64> =
                (0..50).map(|i| values[(row + i / 10) * 20 + column + i % 10]).collect();
            open.write(&[row, column], &[5, 10], &part).unwrap();
        }
        assert_eq!(
            open.write(&[29, 0], &[2, 1], &[1.0, 2.0]).unwrap_err().kind(),
            ErrorKind::Request
        );
        assert_eq!(open.write(&[0, 0], &[1, 1], &[1f32]).unwrap_err().kind(), ErrorKind::Request);
        assert_eq!(
            writer.clone().begin().err().map(|error| error.kind()),
            Some(ErrorKind::Busy),
            "a second writer"
        );
        let found = open.finish().unwrap().to_vec::<f64>().unwrap();
        assert_eq!(found, [&values[..400], &[0.0; 200]].concat(), "{writer:?}");
        assert_eq!(writer.begin().err().map(|error| error.kind()), Some(ErrorKind::Exists));
    }
}

#[test]
fn what_is_dropped_or_stopped_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    drop(Writer::new(folder.path().join("a.h5"), DType::F32, &[9]).begin().unwrap());
    let endless = Tensor::from_strided(&[0.5], &[1 << 20, 1 << 20], &[0, 0], 0).unwrap().exp();
    let job = Einsum::new("ij,ij->i")
        .unwrap()
        .operand(&endless)
        .operand(&endless)
        .on_progress(|_| ControlFlow::Break(()));
    assert_eq!(job.write_to(folder.path().join("b.npy")).unwrap_err().kind(), ErrorKind::Stopped);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn lazy_operations_match_plain_loops() -> einstream::Result<()> {
    let values = fractions(6 * 10);
    let a = Tensor::from_slice(&values, &[6, 10])?;
    let square = a.unpack_tril(1)?.slice(0, 1..6, -2)?.transpose(&[2, 0, 1])?.reshape(&[4, 12])?;
    let element = |i: usize, j: usize| {
        let row = 5 - 2 * (j / 4);
        let p = (j % 4).max(i);
        let q = (j % 4).min(i);
        values[10 * row + p * (p + 1) / 2 + q]
    };
    let found = (&(&square * 0.5)? - &square.mean(&[0])?)?.abs().max(&[1])?.to_vec::<f64>()?;
    for (i, found) in found.into_iter().enumerate() {
        let centred =
            |j| (0.5 * element(i, j) - (0..4).map(|k| element(k, j)).sum::<f64>() / 4.0).abs();
        assert_eq!(found, (0..12).map(centred).fold(0.0, f64::max));
    }

    let mut b = a.astype(DType::F32);
    b.assign((&b + &a)?)?;
    assert_eq!((b.dtype(), b.to_vec::<f64>()?[7]), (DType::F32, 2.0 * values[7]));
    assert!(b.assign((&b * Complex64::I)?).is_err());
    let large = Tensor::from_vec(vec![1, u64::MAX, 7], &[3])?;
    assert_eq!(large.max(&[0])?.to_vec::<u64>()?, [u64::MAX]);
    Ok(())
}

#[test]
fn alpha_beta_and_order_in_memory() -> einstream::Result<()> {
    let a = Tensor::from_slice(&[1.0, 2.0, 3.0, 4.5], &[2, 2])?;
    let job = || Einsum::new("ij,jk->ik").map(|job| job.operand(&a).operand(&a));
    let mut c = [1.0, 10.0, 100.0, 1000.0];
    job()?.alpha(2).beta(0.5).write_into(&mut c)?;
    assert_eq!(c, [14.5, 27.0, 83.0, 552.5]);
    let outcome = job()?.order(Order::ColumnMajor).compute()?;
    assert_eq!(outcome.tensor.as_slice::<f64>(), Some(&[7.0, 16.5, 11.0, 26.25][..]));
    Ok(())
}

#[test]
fn a_function_is_streamed_and_its_error_comes_back() -> einstream::Result<()> {
    let rows = Tensor::from_function(&[3000, 1000], None, |start, shape, elements: &mut [f64]| {
        if start[0] + shape[0] > 2000 {
            return Err(Error::caused_by(std::fmt::Error));
        }
        elements.chunks_mut(shape[1]).zip(start[0]..).for_each(|(row, i)| row.fill(i as f64 / 4.0));
        Ok(())
    })?;
    let outcome = Einsum::from(rows.slice(0, ..2000, 1)?.sum(&[0, 1])?).memory(mib(3)).compute()?;
    assert_eq!(outcome.tensor.to_vec::<f64>()?, [1999.0 * 1000.0 * 250.0]);
    assert!(outcome.report.peak_memory <= mib(3) as u64);
    let error = rows.sum(&[0, 1])?.to_vec::<f64>().unwrap_err();
    assert!(std::error::Error::source(&error).is_some_and(|cause| cause.is::<std::fmt::Error>()));
    Ok(())
}

#[test]
fn a_product_with_an_absent_tile_is_skipped() -> einstream::Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let n = 256;
    let mut writer = Writer::new(folder.path().join("a.h5"), DType::F64, &[4 * n, 4 * n])
        .chunks(&[n, n])
        .begin()?;
    writer.write(&[n, 2 * n], &[n, n], &vec![0.5; n * n])?;
    let a = writer.finish()?;
    let job = Einsum::new("ik,jk->ij")?.operand(&a).operand(&a).memory(mib(2));
    let outcome = job.write_to(folder.path().join("c.npy"))?;
    let inside = |i: usize| (n..2 * n).contains(&i);
    let expected = (0..16 * n * n)
        .map(|at| if inside(at / (4 * n)) && inside(at % (4 * n)) { 64.0 } else { 0.0 });
    assert!(outcome.tensor.to_vec::<f64>()?.into_iter().eq(expected));
    assert!(
        outcome.report.tiles_skipped > 0
            && outcome.report.flops < 0.25 * 2.0 * (4.0 * n as f64).powi(3)
    );
    Ok(())
}

#[test]
fn slips_are_explained() {
    let a = || Tensor::from_vec(vec![1.0; 6], &[2, 3]).unwrap();
    let scalar = einstream::Backend::named("scalar").unwrap();
    for (error, message) in [
        (Tensor::from_slice(&[1.0], &[2]).err(), "but 1 were given"),
        (Tensor::from_strided(&[1.0; 4], &[3], &[2], 0).err(), "does not fit"),
        (a().slice(1, 2..9, 1).err(), "is no slice of axis 1"),
        (Einsum::from(a()).operand(a()).compute().err(), "no further operands"),
        (Einsum::from(a()).vjp(a()).err(), "gradients need an einsum"),
        (einstream::QuantizedTensor::from_bytes(b"none").err(), "not the bytes"),
        (scalar.quantize(&[1.0, f32::NAN], 1).err(), "has no code"),
        (scalar.quantize(&[1.0; 3], 2).err(), "rows of one length"),
        (einstream::set_config("rebalance", Some("maybe")).err(), "true or false"),
    ] {
        let error = error.expect(message).to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn triangles_are_unpacked_and_packed() -> einstream::Result<()> {
    let stored = Tensor::from_vec(vec![1.0, 2.0, 3.0], &[3])?;
    let symmetric = stored.unpack_tril(0)?;
    let antisymmetric = stored.unpack_strict_tril(0)?;
    let others = [symmetric.pack_tril(0)?, antisymmetric.pack_strict_tril(0)?];
    let (results, _) = Einsum::from(antisymmetric)
        .allow_scratch(false)
        .compute_with(&others, &[None, None, None])?;
    assert_eq!(results[0].to_vec::<f64>()?, [0.0, -1.0, -2.0, 1.0, 0.0, -3.0, 2.0, 3.0, 0.0]);
    assert_eq!(results[1].to_vec::<f64>()?, [1.0, 2.0, 3.0]);
    assert_eq!(results[2].to_vec::<f64>()?, [1.0, 2.0, 3.0]);
    Ok(())
}

#[test]
fn rankings_statistics_and_joins_match_plain_loops() -> einstream::Result<()> {
    let values = fractions(4 * 25);
    let x = Tensor::from_slice(&values, &[4, 25])?;
    let (top, indices) = x.topk(2, 1, true)?;
    let (top, indices) = (top.to_vec::<f64>()?, indices.to_vec::<i64>()?);
    let variances = x.var(&[1], 1.0)?.to_vec::<f64>()?;
    // The logarithms of the negative numbers are NaN.
    let mean_logs = x.greater(0.0)?.select(x.log()?, f64::NAN)?.nanmean(&[1])?.to_vec::<f64>()?;
    for (at, row) in values.chunks(25).enumerate() {
        let mut order: Vec<usize> = (0..25).collect();
        order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
        assert_eq!(indices[2 * at..][..2], [order[0] as i64, order[1] as i64]);
        assert_eq!(top[2 * at..][..2], [row[order[0]], row[order[1]]]);
        let mean = row.iter().sum::<f64>() / 25.0;
        let variance = row.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / 24.0;
        assert!((variances[at] - variance).abs() < 1e-12);
        let logs: Vec<f64> = row.iter().filter(|&&value| value > 0.0).map(|v| v.ln()).collect();
        assert!((mean_logs[at] - logs.iter().sum::<f64>() / logs.len() as f64).abs() < 1e-12);
    }
    let joined = Tensor::concatenate(&[x.take(0, &[3, 0])?, x.clone()], 0)?;
    assert_eq!(joined.to_vec::<f64>()?, [&values[75..], &values[..25], &values].concat());
    Ok(())
}
