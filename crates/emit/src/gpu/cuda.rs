//! CUDA and HIP, which differ in a prefix.

use einstream_tensor::elementwise::{Code, Spelling};
use einstream_tensor::{DType, Element, Scalar, format_shape};

use super::{BLOCK_LEN, Dialect, Kernel, indented};
use crate::script::Script;
use crate::syntax::list;

#[derive(Clone, Copy)]
pub enum Runtime {
    Cuda,
    Hip,
}

/// The most blocks in one launch. With a larger result, each thread takes several elements.
const MAX_BLOCKS: usize = 1 << 20;

/// Functions that the table's spellings may call, beside those of the language.
const HELPERS: &str = "\
template <class T> __device__ T absolute(T a) { return a < 0 ? -a : a; }
template <class T> __device__ T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ T maximum(T a, T b) { return a > b || a != a ? a : b; }
__device__ inline long long power(long long a, long long b) {
    long long product = b >= 0 || a * a == 1;
    for (b = absolute(b); b > 0; b /= 2, a *= a) product *= b % 2 ? a : 1;
    return product;
}
";

impl Dialect for Runtime {
    fn integer_division(&self) -> &'static str {
        "/"
    }

    fn code(&self, spelling: &Spelling) -> Code {
        spelling.cuda
    }

    fn type_name(&self, dtype: DType) -> Option<String> {
        let name = match dtype {
            DType::Bool => "bool",
            DType::I8 => "signed char",
            DType::I16 => "signed short",
            DType::I32 => "signed int",
            DType::I64 => "signed long long",
            DType::U8 => "unsigned char",
            DType::U16 => "unsigned short",
            DType::U32 => "unsigned int",
            DType::U64 => "unsigned long long",
            DType::F32 => "float",
            DType::F64 => "double",
            _ => return None,
        };
        Some(name.into())
    }

    fn declare(&self, type_name: &str, name: &str, value: &str) -> String {
        format!("{type_name} {name} = {value};")
    }

    fn assign(&self, name: &str, value: &str) -> String {
        format!("{name} = {value};")
    }

    fn load(&self, array: usize, index: &str) -> String {
        format!("x{array}[{index}]")
    }

    fn choose(&self, condition: &str, then: &str, otherwise: &str) -> String {
        format!("({condition} ? {then} : {otherwise})")
    }

    /// C has no literal for the least integer, an infinity or a NaN, so bits stand in for those kinds.
    fn constant(&self, value: Scalar, dtype: DType, _type_name: &str) -> String {
        let number = f64::from_scalar(value);
        if dtype.is_exact() {
            format!("{:#x}ull", i64::from_scalar(value))
        } else if number.is_finite() {
            format!("{number:?}")
        } else {
            format!("__longlong_as_double({:#x}ull)", number.to_bits())
        }
    }

    fn convert(&self, value: &str, type_name: &str) -> String {
        format!("({type_name}){value}")
    }

    fn source(&self, script: &Script, type_names: &[String], kernels: &[Kernel]) -> String {
        let mut definitions = String::new();
        let mut launches = String::new();
        for kernel in kernels {
            definitions += &definition(kernel, type_names);
            launches += &indented(&self.launch(kernel, script, type_names, kernels), 1);
        }
        let operands: Vec<usize> = (0..script.operands().len()).collect();
        let describe = |&at: &usize| format!("x{at} {}", format_shape(&script.arrays[at].shape));
        let (header, caveat) = match self {
            Self::Cuda => ("cuda_runtime.h", ""),
            Self::Hip => (
                "hip/hip_runtime.h",
                ", whose kernels of this kind have been compiled, but never run on a GPU",
            ),
        };
        format!(
            "// Made by einstream{caveat}.
#ifndef __CUDACC_RTC__
#include <{header}>
#endif

{HELPERS}{definitions}
#ifndef __CUDACC_RTC__
// The arrays are on the device, in row-major order: {shapes}. The last is the result.
extern \"C\" {api}Error_t contract({parameters}) {{
    {api}Error_t status = {api}Success;
{launches}    return status ? status : {api}DeviceSynchronize();
}}
#endif
",
            api = self.prefix(),
            shapes = list(operands.iter().chain([&script.result()]).map(describe)),
            parameters = parameters(&operands, script.result(), type_names),
        )
    }
}

impl Runtime {
    /// What the names of its functions begin with.
    fn prefix(self) -> &'static str {
        match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
        }
    }

    /// The host's statements for `kernel`: allocate its result, run it, and free what is done with.
    fn launch(
        self,
        kernel: &Kernel,
        script: &Script,
        type_names: &[String],
        kernels: &[Kernel],
    ) -> Vec<String> {
        let api = self.prefix();
        let Kernel { result, len, .. } = *kernel;
        let mut statements = Vec::new();
        if result != script.result() {
            statements.push(format!("{} *x{result} = nullptr;", type_names[result]));
            statements.push(format!(
                "if (!status) status = {api}Malloc((void **)&x{result}, {len}ull * sizeof *x{result});"
            ));
        }
        let blocks = len.div_ceil(BLOCK_LEN).clamp(1, MAX_BLOCKS);
        statements.push(format!(
            "if (!status) step{result}<<<{blocks}, {BLOCK_LEN}>>>({}), status = {api}GetLastError();",
            kernel.arguments()
        ));
        for array in kernel.last_reads(script, kernels) {
            statements.push(format!("{api}Free(x{array});"));
        }
        statements
    }
}

/// The parameters of a function that reads the arrays `inputs` and writes the array `result`.
fn parameters(inputs: &[usize], result: usize, type_names: &[String]) -> String {
    let inputs = inputs.iter().map(|&at| format!("const {} *x{at}", type_names[at]));
    list(inputs.chain([format!("{} *x{result}", type_names[result])]))
}

fn definition(kernel: &Kernel, type_names: &[String]) -> String {
    let Kernel { result, len, turns, value, .. } = kernel;
    format!(
        "
extern \"C\" __global__ void step{result}({parameters}) {{
    for (long long at = blockIdx.x * {BLOCK_LEN}ll + threadIdx.x; at < {len}; at += gridDim.x * {BLOCK_LEN}ll) {{
{before_loop}        for (long long turn = 0; turn < {turns}; turn++) {{
{in_loop}        }}
{after_loop}        x{result}[at] = {value};
    }}
}}
",
        parameters = parameters(&kernel.inputs, *result, type_names),
        before_loop = indented(&kernel.before_loop, 2),
        in_loop = indented(&kernel.in_loop, 3),
        after_loop = indented(&kernel.after_loop, 2),
    )
}
