"""Exports that need no large install. tests/exports has the others."""

import ctypes
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import einstream as es
import exported

# CUDA on the processor: a launch is a loop over its threads.
RUNTIME = """
#include <math.h>
#include <stdlib.h>
#include <string.h>
#define __global__
#define __device__
static struct { long long x; } blockIdx, threadIdx, gridDim;
#define LAUNCH(blocks, threads, call) [&] { gridDim.x = blocks; \\
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) \\
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) call; }()
typedef int cudaError_t;
enum { cudaSuccess };
static int cudaMalloc(void **to, size_t bytes) { return !(*to = malloc(bytes + 1)); }
static void cudaFree(void *memory) { free(memory); }
static int cudaGetLastError() { return 0; }
static int cudaDeviceSynchronize() { return 0; }
static double __longlong_as_double(long long bits) { double x; memcpy(&x, &bits, 8); return x; }
"""
CXX = os.environ.get("CXX", "c++")


@pytest.mark.skipif(not shutil.which(CXX), reason="there is no C++ compiler")
@pytest.mark.parametrize("case", exported.REAL)
def test_cuda_on_the_processor(rng, case):
    def run(plan, operands, like):
        source = re.sub(r"(\w+)<<<(.*?)>>>(\(.*?\))", r"LAUNCH(\2, \1\3)", plan.emit("cuda"))
        Path("cuda_runtime.h").write_text(RUNTIME)
        Path("plan.cpp").write_text(source)
        subprocess.run([CXX, "-I.", "-shared", "-fPIC", "plan.cpp", "-o", "plan.so"], check=True)
        arrays = [*(np.array(own, order="C") for own in operands), np.full_like(like, 7)]
        contract = ctypes.CDLL(os.path.abspath("plan.so")).contract
        assert contract(*(ctypes.c_void_p(own.ctypes.data) for own in arrays)) == 0
        return arrays[-1]

    exported.check(case, rng, run)


def test_what_cannot_be_exported_is_named():
    with pytest.raises(ValueError, match="unknown target 'fortran'; use stablehlo"):
        es.plan("i->", np.ones(3)).emit("fortran")
    with pytest.raises(ValueError, match="cannot emit cuda: its kernels have no complex128"):
        es.plan("i->", np.ones(3, complex)).emit("cuda")
    with pytest.raises(ValueError, match="pack_tril cannot be exported"):
        es.open(np.ones((3, 3))).pack_tril().plan().emit("jax")
    with pytest.raises(ValueError, match="argmax, argmin or topk cannot be exported"):
        es.open(np.ones((3, 3))).argmax(axis=0).plan().emit("jax")


@pytest.mark.parametrize("target", ["stablehlo", "jax", "torch", "triton", "cuda", "hip"])
def test_no_name_reaches_the_code(target):
    np.save("ф.npy", np.ones((3, 3)))
    assert es.plan("αβ,βγ", "ф.npy", "ф.npy").emit(target).isascii()
