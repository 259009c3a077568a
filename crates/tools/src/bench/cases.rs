//! The standard cases.

use std::path::{Path, PathBuf};

use einstream_engine::{Contraction, Job, Options, PlannedJob, Session, Tensor};
use einstream_tensor::{Allocation, DType, Layout, Result, Scalar, ViewMut};

use crate::files::temporary_folder;

pub struct Case {
    pub name: &'static str,
    pub expression: &'static str,
    /// The extents of the indices, in the order in which they first appear.
    pub extents: &'static [usize],
    pub dtype: DType,
    /// For a case that runs from files to a file, its budget.
    pub memory: Option<usize>,
}

pub const fn case(name: &'static str, expression: &'static str, extents: &'static [usize]) -> Case {
    Case { name, expression, extents, dtype: DType::F64, memory: None }
}

pub static CASES: [Case; 12] = [
    Case { dtype: DType::F32, ..case("product-f32", "ik,kj->ij", &[2048; 3]) },
    case("product-f64", "ik,kj->ij", &[2048; 3]),
    Case { dtype: DType::C128, ..case("product-c128", "ik,kj->ij", &[1280; 3]) },
    case("contraction", "akbl,clkd->abcd", &[48; 6]),
    case("thin-contraction", "adb,cd->cba", &[288, 288, 288, 24]),
    case("small-batches", "bik,bkj->bij", &[200_000, 8, 8, 8]),
    case("attention-scores", "hqd,hkd->hqk", &[32, 1024, 64, 1024]),
    case("matrix-vector", "ik,k->i", &[6000, 6000]),
    case("permutation", "abcd->dcba", &[64; 4]),
    case("chain", "bi,ij,bj->b", &[200_000, 128, 128]),
    Case { memory: Some(32 << 20), ..case("product-on-disk", "ik,kj->ij", &[3072; 3]) },
    Case {
        memory: Some(32 << 20),
        ..case("transform-on-disk", "pqrs,pi,qa,rj,sb->iajb", &[80, 80, 80, 80, 16, 64, 16, 64])
    },
];

/// A case's arrays.
pub struct Prepared {
    operands: Vec<Tensor<'static>>,
    output: Output,
    /// The size of the operands and the result together.
    pub bytes: f64,
    _folder: tempfile::TempDir,
}

enum Output {
    Memory(Allocation, Layout),
    File(PathBuf, usize),
}

/// A row-major array of numbers of both signs.
pub fn filled(dtype: DType, shape: &[usize]) -> Result<(Allocation, Layout)> {
    const PERIOD: usize = 10_007;
    let rng = &mut fastrand::Rng::with_seed(1);
    let mut pattern = vec![0; PERIOD * dtype.size()];
    for element in pattern.chunks_mut(dtype.size()) {
        Scalar::Complex(rng.f64() - 0.5, rng.f64() - 0.5).write(dtype, element);
    }
    let mut bytes = Allocation::new(shape.iter().product::<usize>() * dtype.size())?;
    bytes.chunks_mut(pattern.len()).for_each(|run| run.copy_from_slice(&pattern[..run.len()]));
    Ok((bytes, Layout::row_major(dtype, shape)))
}

impl Case {
    /// Makes the arrays, with the first index `shrink` times as short. Any files go below `parent`.
    pub fn prepare(&self, parent: &Path, shrink: usize) -> Result<Prepared> {
        let temporary = temporary_folder(parent, "einstream-bench-")?;
        let folder = temporary.path();
        let mut extents = self.extents.to_vec();
        extents[0] /= shrink;
        let mut letters: Vec<char> = Vec::new();
        let mut shapes: Vec<Vec<usize>> = Vec::new();
        for term in self.expression.replace("->", ",").split(',') {
            letters.extend(
                term.chars().filter(|letter| !letters.contains(letter)).collect::<Vec<_>>(),
            );
            let extent =
                |letter| extents[letters.iter().take_while(|&&known| known != letter).count()];
            shapes.push(term.chars().map(extent).collect());
        }
        let bytes = shapes
            .iter()
            .map(|shape| (shape.iter().product::<usize>() * self.dtype.size()) as f64)
            .sum();
        let output = match (self.memory, shapes.pop().unwrap_or_default()) {
            (Some(memory), _) => Output::File(folder.join("result.h5"), memory),
            (None, shape) => {
                filled(self.dtype, &shape).map(|(bytes, layout)| Output::Memory(bytes, layout))?
            }
        };
        let operand = |(number, shape): (usize, &Vec<usize>)| {
            let (bytes, layout) = filled(self.dtype, shape)?;
            let tensor = Tensor::from_bytes(bytes, layout)?;
            match self.memory {
                Some(_) => {
                    let job = Job::new(Contraction::of(tensor), Session::new(Options::default())?);
                    let location = folder.join(format!("{number}.h5")).into();
                    Ok(job.plan_to(&location, None)?.run()?.tensor)
                }
                None => Ok(tensor),
            }
        };
        Ok(Prepared {
            operands: shapes.iter().enumerate().map(operand).collect::<Result<_>>()?,
            output,
            bytes,
            _folder: temporary,
        })
    }
}

impl Prepared {
    /// Plans `job`, which has no operands yet, on these arrays.
    pub fn plan<'a>(&'a mut self, mut job: Job<'a>) -> Result<PlannedJob<'a>> {
        job.contraction.operands =
            self.operands.iter().map(|operand| operand.clone().into()).collect();
        match &mut self.output {
            Output::Memory(bytes, layout) => {
                job.plan_into(ViewMut { bytes, layout: layout.clone() })
            }
            Output::File(path, memory) => {
                let options = job.session.options().clone();
                let options = Options { memory: Some(*memory), overwrite: true, ..options };
                job.session = job.session.with_options(options);
                job.plan_to(&path.clone().into(), None)
            }
        }
    }
}
