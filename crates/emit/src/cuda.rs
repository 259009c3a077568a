//! CUDA and HIP, which differ in a prefix.

use einstream_tensor::{Binary, DType, Element, Scalar, Unary, format_shape};

use crate::kernels::{Dialect, Kernel};
use crate::walk::Script;
use crate::{list, lower_case};

/// With the runtime's prefix.
pub struct Cuda(pub &'static str);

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

impl Dialect for Cuda {
    const QUOTIENT: &str = "/";

    fn type_name(&self, dtype: DType) -> Option<String> {
        let integer = ["char", "short", "int", "long long"].get(dtype.size().ilog2() as usize);
        Some(match (dtype, dtype.numpy_kind()?) {
            (DType::Bool, _) => "bool".into(),
            (DType::F32, _) => "float".into(),
            (DType::F64, _) => "double".into(),
            (_, 'i') => format!("signed {}", integer?),
            (_, 'u') => format!("unsigned {}", integer?),
            _ => return None,
        })
    }

    fn assign(&self, type_name: Option<&str>, name: &str, value: &str) -> String {
        format!("{} {name} = {value};", type_name.unwrap_or_default()).trim_start().into()
    }

    fn load(&self, array: usize, index: &str) -> String {
        format!("x{array}[{index}]")
    }

    fn constant(&self, value: Scalar, dtype: DType, _: &str) -> String {
        match f64::from_scalar(value) {
            _ if dtype.is_exact() => format!("{:#x}ull", i64::from_scalar(value)),
            number if number.is_finite() => format!("{number:?}"),
            number => format!("__longlong_as_double({:#x}ull)", number.to_bits()),
        }
    }

    fn convert(&self, value: &str, type_name: &str) -> String {
        format!("({type_name}){value}")
    }

    fn function(&self, function: Unary, value: &str) -> String {
        let name = if function == Unary::Abs { "absolute".into() } else { lower_case(function) };
        format!("{name}({value})")
    }

    fn function_of_two(&self, function: Binary, dtype: DType, [a, b]: [&str; 2]) -> String {
        let name = match function {
            Binary::Min => "minimum",
            Binary::Max => "maximum",
            _ if dtype.is_exact() => "power",
            _ => "pow",
        };
        format!("{name}({a}, {b})")
    }

    fn finish(&self, script: &Script, types: &[String], kernels: &[Kernel]) -> String {
        let (api, last) = (self.0, script.arrays.len() - 1);
        let parameters = |read: &[usize], written: usize| {
            list(
                read.iter()
                    .map(|&at| format!("const {} *x{at}", types[at]))
                    .chain([format!("{} *x{written}", types[written])]),
            )
        };
        let (mut definitions, mut launches) = (String::new(), String::new());
        for kernel in kernels {
            let Kernel { result, arrays, len, turns, value, .. } = kernel;
            definitions += &format!(
                "
extern \"C\" __global__ void step{result}({}) {{
    for (long long at = blockIdx.x * 256ll + threadIdx.x; at < {len}; at += gridDim.x * 256ll) {{
{}        for (long long turn = 0; turn < {turns}; turn++) {{
{}        }}
{}        x{result}[at] = {value};
    }}
}}
",
                parameters(arrays, *result),
                kernel.part(0, 2),
                kernel.part(1, 3),
                kernel.part(2, 2),
            );
            if *result != last {
                launches += &format!("    {} *x{result} = nullptr;\n", types[*result]);
                launches += &format!(
                    "    if (!status) status = {api}Malloc((void **)&x{result}, {len}ull * sizeof *x{result});\n"
                );
            }
            let (blocks, arguments) = (
                len.div_ceil(256).clamp(1, 1 << 20),
                list(arrays.iter().chain([result]).map(|at| format!("x{at}"))),
            );
            launches += &format!(
                "    if (!status) step{result}<<<{blocks}, 256>>>({arguments}), status = {api}GetLastError();\n"
            );
            launches.extend(
                kernel.last_reads(script, kernels).map(|at| format!("    {api}Free(x{at});\n")),
            );
        }
        let operands: Vec<usize> = (0..script.operands().len()).collect();
        let shapes = list(
            operands
                .iter()
                .chain([&last])
                .map(|&at| format!("x{at} {}", format_shape(&script.arrays[at].shape))),
        );
        let header = if api == "hip" { "hip/hip_runtime.h" } else { "cuda_runtime.h" };
        let caveat = match api {
            "hip" => ", whose kernels of this kind have been compiled, but never run on a GPU",
            _ => "",
        };
        format!(
            "// Made by einstream{caveat}.
#ifndef __CUDACC_RTC__
#include <{header}>
#endif

{HELPERS}{definitions}
#ifndef __CUDACC_RTC__
// The arrays are on the device, in row-major order: {shapes}. The last is the result.
extern \"C\" {api}Error_t contract({}) {{
    {api}Error_t status = {api}Success;
{launches}    return status ? status : {api}DeviceSynchronize();
}}
#endif
",
            parameters(&operands, last)
        )
    }
}
