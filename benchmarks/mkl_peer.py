"""Matrix products by Intel's MKL, from the library in its wheel or else the one inside PyTorch."""

import ctypes
import functools
import importlib.util
import os
import sys
from pathlib import Path

import numpy as np

from benchmarks import machine
from benchmarks.harness import Array

ROW_MAJOR, AS_IT_IS = 101, 111
PREFIXES = {"float32": "s", "float64": "d", "complex128": "z"}


@functools.cache
def _library() -> ctypes.CDLL | None:
    """MKL, if it is installed. It exists only for x86-64."""
    path = max(Path(sys.prefix, "lib").glob("libmkl_rt.so*"), default=None)
    if path is None:
        return None
    # Its threads would otherwise spin for 200 ms after a call, and slow the next side's run.
    os.environ.setdefault("KMP_BLOCKTIME", "20")
    mkl = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    mkl.MKL_Set_Num_Threads(machine.threads())
    return mkl


def is_available() -> bool:
    if _library():
        return True
    if not importlib.util.find_spec("torch"):
        return False
    return bool(importlib.import_module("torch").backends.mkl.is_available())


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, for row-major matrices of one type."""
    if not _library():
        torch = importlib.import_module("torch")
        product: Array = (torch.from_numpy(a) @ torch.from_numpy(b)).numpy()
        return product
    (rows, depth), columns = a.shape, b.shape[1]
    c = np.empty((rows, columns), a.dtype)
    one, zero = np.ones(1, a.dtype), np.zeros(1, a.dtype)

    def address(array: Array) -> ctypes.c_void_p:
        return ctypes.c_void_p(array.ctypes.data)

    def scalar(value: Array) -> object:
        """CBLAS takes a complex number by its address, and a real one by value."""
        if value.dtype.kind == "c":
            return address(value)
        return np.ctypeslib.as_ctypes_type(value.dtype)(value.item())

    gemm = getattr(_library(), f"cblas_{PREFIXES[a.dtype.name]}gemm")
    shape = (ROW_MAJOR, AS_IT_IS, AS_IT_IS, rows, columns, depth)
    factors = (address(a), depth, address(b), columns)
    gemm(*shape, scalar(one), *factors, scalar(zero), address(c), columns)
    return c
