"""The quantized tensor."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from einstream import _job, _sources, _tensor
from einstream._errors import KindError
from einstream._keywords import Keywords
from einstream._native import Codes, Node

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from einstream._native import Location


def location_of(place: object) -> Location:
    """`place` for the engine; it must name a file."""
    location = _sources.as_location(place)
    if location is None:
        raise KindError(f"a location is text or a path, not {type(place).__name__}")
    return location


class QuantizedTensor(_tensor.Tensor):
    """Packed codes with their scales. `quantize` makes one, and `open` streams one from a file.

    It is a `Tensor` of the float type that it was made from, and is decoded piece by piece wherever
    it is used. Slices, `reshape` and `transpose` stay quantized and keep their values. Operators
    and reductions give a lazy `Tensor` of the exact result; `add`, `subtract`, `multiply` and `+=`
    and its kin round that to this tensor's format.

    >>> q = es.quantize(np.array([[0.5, -1.0], [2.0, 8.0]], "float32"), "int8", per="axis:0")
    >>> q.codes
    array([[  64, -127],
           [  32,  127]], dtype=int8)
    >>> q.nbytes, q.error < 0.01
    (12, True)
    >>> q[1].dequantize().round(1)
    array([2., 8.], dtype=float32)
    """

    __slots__ = ("_loaded",)

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._loaded: Codes | None = None

    @property
    def _codes(self) -> Codes:
        if self._loaded is None:
            self._loaded = Codes(self._node)
        return self._loaded

    def _fact(self, key: str) -> Any:
        # Only a view has to be laid out before it has a size.
        return json.loads(self._node.quantization() or self._codes.node().quantization() or "")[key]

    @property
    def format(self) -> str:
        """What the codes stand for, such as `"int4"`."""
        return str(self._fact("format"))

    @property
    def per(self) -> str:
        """What shares a scale, such as `"block:32"`."""
        return str(self._fact("per"))

    @property
    def asymmetric(self) -> bool:
        """Whether each scale has a zero point of its own."""
        return bool(self._fact("asymmetric"))

    @property
    def bits(self) -> float:
        """Bits in a code; their mean, if they vary."""
        bits = float(self._fact("bits"))
        return int(bits) if bits.is_integer() else bits

    @property
    def bits_per_element(self) -> float:
        """Bits for each element, scales included."""
        return float(self._fact("bits_per_element"))

    @property
    def range(self) -> tuple[int, int]:
        """The least and the greatest code."""
        least, greatest = self._fact("range")
        return least, greatest

    @property
    def device(self) -> str:
        """Where it is computed on."""
        return "cpu"

    @property
    def nbytes(self) -> int:
        """Bytes of codes, scales, zero points and widths."""
        return int(self._fact("nbytes"))

    @property
    def overhead(self) -> int:
        """The bytes that are not codes."""
        return int(self._fact("overhead"))

    @property
    def compression_ratio(self) -> float:
        """Its size as floats of `dtype`, over `nbytes`."""
        return float(self._fact("compression_ratio"))

    @property
    def error(self) -> float | None:
        """The measured relative error, in the Frobenius norm; None for given codes or a slice."""
        error: float | None = self._fact("error")
        return error

    def _narrowed(self, integers: NDArray[Any]) -> NDArray[Any]:
        return integers.astype(np.min_scalar_type(min(self.range) or max(self.range)))

    @property
    def codes(self) -> NDArray[Any]:
        """One code for each element."""
        return self._narrowed(self._codes.codes()).reshape(self.shape)

    @property
    def packed(self) -> NDArray[np.uint8]:
        """The codes as they are stored, which `Quantizer.from_packed` takes."""
        return np.frombuffer(self._codes.packed(), np.uint8)

    @property
    def scales(self) -> NDArray[Any]:
        """One scale, one for each channel, or one in place of each block."""
        scales = self._codes.scales().reshape(self._codes.scale_shape())
        return scales if self._node.dtype == "float64" else scales.astype(np.float32)

    @property
    def zero_points(self) -> NDArray[Any]:
        """The code that stands for zero under each scale of an integer format; else zeros."""
        return self._narrowed(self._codes.zero_points()).reshape(self._codes.scale_shape())

    @property
    def widths(self) -> NDArray[np.uint8] | None:
        """The bits of each channel in the mixed format."""
        return np.frombuffer(self._codes.widths(), np.uint8) if self.format == "mixed" else None

    @property
    def kept(self) -> list[int]:
        """The indices of the summed axis whose elements are floats."""
        return self._codes.kept()

    @property
    def prepared_bytes(self) -> int:
        """Bytes of the layout that the first product makes of it, and that it then keeps."""
        return self._node.prepared_bytes()

    def load(self, **keywords: Unpack[Keywords]) -> QuantizedTensor:
        """The tensor in memory, still quantized. Nothing is computed, so no option applies."""
        return QuantizedTensor(Codes(self._node).node())

    def dequantize(
        self,
        dtype: DTypeLike | None = None,
        out: _job.Out = None,
        **keywords: Unpack[Keywords],
    ) -> Any:
        """The values as floats, in an array or at a location. Takes `einsum`'s options."""
        values = (self if dtype is None else self.astype(dtype)).compute(out, **keywords)
        return np.asarray(values) if out is None else values

    def save(self, location: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the codes and the scales to HDF5, Zarr, safetensors or npy."""
        self._codes.save(location_of(location), overwrite)

    def _like(self, value: _tensor.Tensor) -> QuantizedTensor:
        return QuantizedTensor(self._codes.requantize(value._node))

    def add(self, other: Any) -> QuantizedTensor:
        """The sum, quantized as this tensor is."""
        return self._like(self + other)

    def subtract(self, other: Any) -> QuantizedTensor:
        """The difference, quantized as this tensor is."""
        return self._like(self - other)

    def multiply(self, other: Any) -> QuantizedTensor:
        """The element-wise product, quantized as this tensor is."""
        return self._like(self * other)

    def _assign(self, node: Node) -> None:
        self._node, self._loaded = self._codes.requantize(node), None

    def __getitem__(self, key: Any) -> QuantizedTensor:
        return QuantizedTensor(super().__getitem__(key)._node)

    def reshape(self, *shape: int | Sequence[int]) -> QuantizedTensor:
        """The same elements in row-major order, in another shape. One extent may be -1."""
        return QuantizedTensor(super().reshape(*shape)._node)

    def transpose(self, *axes: _tensor.Axes) -> QuantizedTensor:
        """The tensor with its axes in this order, or reversed."""
        return QuantizedTensor(super().transpose(*axes)._node)

    @property
    def T(self) -> QuantizedTensor:
        """The tensor with its axes reversed."""
        return QuantizedTensor(super().T._node)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_bytes, (self._codes.to_bytes(),)

    def __repr__(self) -> str:
        facts = f"shape={self.shape}, dtype={self._node.dtype}"
        if self._node.quantization() is None:
            return f"QuantizedTensor({facts}, a view)"
        return f"QuantizedTensor({facts}, format={self.format}, per={self.per})"


def _from_bytes(data: bytes) -> QuantizedTensor:
    """Pickles refer to this by name."""
    return QuantizedTensor(Codes.from_bytes(data).node())
