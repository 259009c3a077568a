"""einsum for tensors that do not fit in memory.

`einsum` takes what `numpy.einsum` takes. Add `memory=` and `out=` when the data grows, and name
files in place of arrays:

>>> import einstream as es
>>> es.einsum("ik,k->i", [[1.0, 2.0], [3.0, 4.0]], [0.5, 2.0], memory="64MiB")
array([4.5, 9.5])
"""

import importlib
from typing import TYPE_CHECKING

from einstream._errors import AccuracyWarning, BackendWarning, Error, MemoryWarning
from einstream._native import VERSION, backends, register_backend

if TYPE_CHECKING:
    from einstream._array import Array, asarray, concatenate, stack, where
    from einstream._config import config
    from einstream._convolution import conv2d
    from einstream._einsum import einsum, matmul, plan, tensordot, transpose
    from einstream._gradient import vjp
    from einstream._job import Plan
    from einstream._linalg import svd
    from einstream._many import einsum_many
    from einstream._quantize import Calibrator, Quantizer, quantize
    from einstream._quantized import QuantizedTensor
    from einstream._sources import from_function, open
    from einstream._tensor import Tensor
    from einstream._together import compute
    from einstream._verify import assert_matches, verify

__version__: str = VERSION
__all__ = [
    "AccuracyWarning",
    "Array",
    "BackendWarning",
    "Calibrator",
    "Error",
    "MemoryWarning",
    "Plan",
    "QuantizedTensor",
    "Quantizer",
    "Tensor",
    "asarray",
    "assert_matches",
    "backends",
    "compute",
    "concatenate",
    "config",
    "conv2d",
    "einsum",
    "einsum_many",
    "from_function",
    "matmul",
    "open",
    "plan",
    "quantize",
    "register_backend",
    "stack",
    "svd",
    "tensordot",
    "transpose",
    "verify",
    "vjp",
    "where",
]

_PARTS = (
    "_config",
    "_job",
    "_sources",
    "_tensor",
    "_array",
    "_einsum",
    "_many",
    "_linalg",
    "_quantize",
    "_convolution",
    "_gradient",
    "_verify",
    "_together",
)

# cotengra and quimb ask the back end that they were given for these too, through autoray. Our results
# are numpy's arrays, so these are numpy's functions.
_FOR_AUTORAY = {"abs", "array", "conj", "log10", "max", "multiply", "reshape", "sum", "zeros"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Loaded on first use: the command needs none of this, and numpy alone would take the memory
        # that the command is allowed beside its budget.
        if name in __all__:
            for part in _PARTS:
                found = getattr(importlib.import_module(f"{__name__}.{part}"), name, None)
                if found is not None:
                    return globals().setdefault(name, found)
        if name in _FOR_AUTORAY:
            return getattr(importlib.import_module("numpy"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
