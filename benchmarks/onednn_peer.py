"""oneDNN's matmul primitive, through ctypes. ONEDNN_ROOT names the library's prefix."""

import ctypes
import os
from pathlib import Path

import numpy as np

from benchmarks.harness import Array, Call

# From dnnl_types.h.
_TYPES = {"bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
_ROW_MAJOR, _CPU, _IN_ORDER, _UNIMPLEMENTED = 3, 1, 1, 3
_ARGUMENTS = (1, 33, 17)


class _Argument(ctypes.Structure):
    _fields_ = (("number", ctypes.c_int), ("memory", ctypes.c_void_p))


def library() -> Path | None:
    root = Path(os.environ.get("ONEDNN_ROOT", os.environ.get("CONDA_PREFIX", "/usr")))
    return next(root.glob("lib/libdnnl.so.3"), None)


def matmul(a: Array, b: Array, dtype: str) -> Call | None:
    """A function for `a @ b`, or `None` if oneDNN has no such product on this processor."""
    dnnl = ctypes.CDLL(str(library()))

    def make(name: str, *arguments: object) -> ctypes.c_void_p:
        made = ctypes.c_void_p()
        status = getattr(dnnl, f"dnnl_{name}")(ctypes.byref(made), *arguments)
        if status not in (0, _UNIMPLEMENTED):
            raise RuntimeError(f"dnnl_{name} gave {status}")
        return made

    engine = make("engine_create", _CPU, ctypes.c_size_t(0))
    stream = make("stream_create", engine, _IN_ORDER)
    arrays = (a, b, np.zeros((len(a), b.shape[1]), dtype))
    shapes = [(ctypes.c_int64 * 12)(*own.shape) for own in arrays]
    layouts = [
        make("memory_desc_create_with_tag", 2, shape, _TYPES[own.dtype.name], _ROW_MAJOR)
        for own, shape in zip(arrays, shapes)
    ]
    described = make("matmul_primitive_desc_create", engine, *layouts[:2], None, layouts[2], None)
    if not described:
        return None
    primitive = make("primitive_create", described)
    memories = [
        make("memory_create", layout, engine, ctypes.c_void_p(own.ctypes.data))
        for own, layout in zip(arrays, layouts)
    ]
    arguments = (_Argument * 3)(*zip(_ARGUMENTS, memories))

    def call() -> Array:
        if dnnl.dnnl_primitive_execute(primitive, stream, 3, arguments):
            raise RuntimeError("oneDNN's product failed")
        dnnl.dnnl_stream_wait(stream)
        return arrays[2]

    return call
