"""Making quantized tensors, and calibrating for them."""

from __future__ import annotations

import copyreg
import dataclasses
import json
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from einstream import _native, _sources
from einstream._arrays import name_of
from einstream._errors import KindError, RequestError, warn_if_inaccurate
from einstream._keywords import check_types
from einstream._quantized import QuantizedTensor, location_of


def _statistics(text: str) -> _native.Statistics:
    """Pickles refer to this by name."""
    return _native.Statistics.from_json(text)


copyreg.pickle(_native.Statistics, lambda seen: (_statistics, (seen.to_json(),)))


class Calibrator:
    """Finds ranges from batches of any shapes, in a fixed amount of memory.

    `method` is `"minmax"`, `"percentile"` (99.99), `"percentile:X"`, `"entropy"` or `"mse"`, and
    `per` is `"tensor"` or `"axis:N"`. Pass it to `quantize` as `calibration=` or `activations=`.
    With `covariance`, it also gathers the products of the features along the last axis, which
    `activations=` needs for error feedback. That takes 4 bytes for each pair of them.

    >>> seen = es.Calibrator().update(np.array([[-1.0, 0.5]])).update(np.array([3.0]))
    >>> seen.ranges()
    (-1.0, 3.0)
    """

    def __init__(
        self, method: str = "minmax", per: str = "tensor", *, covariance: bool = False
    ) -> None:
        self._seen = _native.Statistics(
            _text("method", method), _text("per", per), bool(covariance)
        )

    def update(self, batch: Any) -> Calibrator:
        """Adds a batch, which may be any operand, and returns the calibrator."""
        self._seen = self._seen.updated(_sources.to_node(batch), {})
        return self

    def merge(self, other: Calibrator) -> Calibrator:
        """Adds all that `other` has seen, and returns the calibrator."""
        if not isinstance(other, Calibrator):
            raise KindError(f"only a Calibrator can be merged, not {type(other).__name__}")
        self._seen = self._seen.merged(other._seen)
        return self

    @property
    def count(self) -> int:
        """The number of values seen."""
        return self._seen.count()

    def ranges(self, format: str = "int8", *, asymmetric: bool = False) -> tuple[Any, Any]:
        """The lower and the upper end of what `format` would cover: numbers, or arrays by channel."""
        ranges = self._seen.ranges(_text("format", format), asymmetric)
        if not ranges:
            raise RequestError("the calibrator has seen no values; give it a batch first")
        low, high = np.array(ranges).T
        return ranges[0] if self._seen.is_per_tensor() else (low, high)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON."""
        self._seen.save(os.path.expanduser(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Calibrator:
        """Reads what `save` wrote."""
        calibrator = cls()
        calibrator._seen = _native.Statistics.load(os.path.expanduser(path))
        return calibrator


@dataclasses.dataclass
class Scheme:
    """A quantizer's options as the engine takes them."""

    format: str | None
    per: str | None
    asymmetric: bool
    seed: int | None
    calibration: str | None
    statistics: _native.Statistics | None
    importance: list[float] | None
    bits: float | None
    rtol: float | None
    scales: NDArray[np.float64] | None
    zero_points: NDArray[np.int32] | None
    widths: list[int] | None
    given_shapes: list[tuple[int, ...]]
    # These two have defaults, so that a pickle without them loads.
    activations: _native.Statistics | None = None
    keep: Sequence[int] = ()


def _text(name: str, value: Any) -> Any:
    if value is not None and not isinstance(value, str):
        raise KindError(f"{name} must be text, not {value!r}")
    return value


def _integers(name: str, values: ArrayLike, low: int, high: int) -> NDArray[np.int32]:
    array = np.ravel(values)
    if (
        array.dtype.kind not in "iuf"
        or not ((low <= array) & (array <= high) & (array % 1 == 0)).all()
    ):
        raise RequestError(f"{name} must be whole numbers from {low} to {high}")
    return array.astype(np.int32)


def _limits(memory: int | str | None, threads: int | None, overwrite: bool) -> _native.Options:
    check_types(memory=memory, threads=threads, overwrite=overwrite)
    if threads is not None and threads < 0:
        raise RequestError("threads cannot be negative")
    budget = None if memory is None else _native.budget(str(memory))
    return {"memory": budget, "threads": threads, "overwrite": overwrite}


def _calibrated(activations: Any, limits: _native.Options) -> Calibrator:
    """A calibrator that has seen `activations`, unless that is one."""
    if isinstance(activations, Calibrator):
        return activations
    calibrator = Calibrator(covariance=True)
    calibrator._seen = calibrator._seen.updated(_sources.to_node(activations), limits)
    return calibrator


class Quantizer:
    """A way to quantize, for any number of tensors. Call it with one.

    Args:
        format: `"int8"`, `"uint8"`, `"int16"`, `"uint16"`, `"int4"`, `"uint4"`, `"binary"`,
            `"nf4"`, `"fp8_e4m3"`, `"fp8_e5m2"`, `"mxfp4"`, `"log8"`, `"log4"`, `"mixed"` or
            `"rotated"`. For `write_model` into GGUF: `"q8_0"`, `"q4_0"`, `"q4_1"`, `"q5_0"`,
            `"q5_1"`, `"q4_k"`, `"q5_k"`, `"q6_k"`, `"iq4_nl"` or `"iq4_xs"`.
        rtol: Pick the smallest format with at most this relative error.
        bits: Pick the most accurate format with at most this many bits for each element, scales
            included; or the size of the mixed or the rotated format.
        per: What shares a scale: `"tensor"`, `"axis:N"`, `"block:N"` or `"block:N@AXIS"`.
        asymmetric: Whether each scale of an integer format has a zero point.
        stochastic: A seed, to round at random without bias in place of to nearest even.
        calibration: `"minmax"`, `"percentile"`, `"percentile:X"`, `"entropy"` or `"mse"`; or a
            `Calibrator`, whose batches then give the scales.
        activations: A batch, or a `Calibrator` of batches, that the tensor will be multiplied
            with, along their last axis. It is rounded for the least error in those products.
        keep: Indices of that axis, in a matrix, whose elements stay floats.
        scales: Scales to use: one, or all of them.
        zero_points: Likewise, zero points.
        widths: The bits of each channel in the mixed format.

    >>> four = es.Quantizer("int4", per="block:32", calibration="mse")
    >>> four(np.linspace(-1, 1, 64)).bits_per_element
    4.5
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        rtol: float | None = None,
        bits: float | None = None,
        per: str | None = None,
        asymmetric: bool = False,
        stochastic: int | None = None,
        calibration: str | Calibrator | None = None,
        activations: Any = None,
        keep: ArrayLike = (),
        scales: ArrayLike | None = None,
        zero_points: ArrayLike | None = None,
        widths: ArrayLike | None = None,
    ) -> None:
        if stochastic is not None and (
            stochastic is False or stochastic % 1 or not 0 <= stochastic < 2**64
        ):
            raise RequestError(f"stochastic takes a seed from 0 to 2**64, not {stochastic!r}")
        if activations is not None:
            activations = _calibrated(activations, {})
        statistics = calibration._seen if isinstance(calibration, Calibrator) else None
        shapes = [np.shape(given) for given in (scales, zero_points) if given is not None]
        if zero_points is not None:
            zero_points = _integers("zero points", zero_points, -(2**15), 2**16 - 1)
        check_types(bits=bits, rtol=rtol)
        self._scheme = Scheme(
            format=_text("format", format),
            per=_text("per", per),
            asymmetric=bool(asymmetric),
            seed=None if stochastic is None else int(stochastic),
            calibration=None if statistics else _text("calibration", calibration),
            statistics=statistics,
            importance=None if activations is None else activations._seen.mean_squares(),
            bits=bits,
            rtol=rtol,
            scales=None if scales is None else np.ravel(scales).astype(np.float64),
            zero_points=zero_points,
            widths=None if widths is None else _integers("widths", widths, 2, 8).tolist(),
            given_shapes=shapes,
            activations=None if activations is None else activations._seen,
            keep=_integers("keep", keep, 0, 2**31 - 1).tolist(),
        )
        self._recipe = _native.Recipe(self._scheme)

    def __getstate__(self) -> Scheme:
        return self._scheme

    def __setstate__(self, scheme: Scheme) -> None:
        self._scheme, self._recipe = scheme, _native.Recipe(scheme)

    def __call__(
        self,
        values: Any,
        out: str | os.PathLike[str] | None = None,
        *,
        memory: int | str | None = None,
        threads: int | None = None,
        overwrite: bool = False,
    ) -> QuantizedTensor:
        """Quantizes any operand: into memory, or within `memory` into the location `out`."""
        node = _sources.to_node(values)
        location = None if out is None else location_of(_sources.reached(out, None, node))
        limits = _limits(memory, threads, overwrite)
        node, advice = self._recipe.quantize(node, location, limits)
        warn_if_inaccurate(advice)
        return QuantizedTensor(node)

    def write_model(
        self,
        source: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        rules: Mapping[str, str] | None = None,
        imatrix: str | os.PathLike[str] | None = None,
        memory: int | str | None = None,
        threads: int | None = None,
        overwrite: bool = False,
    ) -> dict[str, dict[str, Any] | None]:
        """Quantizes a file's floats of two axes or more, and copies its other arrays, into `out`.

        `source` may be a model's folder. `rules` maps patterns of names to formats of their own,
        as in `{"*embed*": "int8:axis:0", "head*": "copy"}`; the first that matches counts.
        `imatrix` is a file of `llama-imatrix`, for a GGUF model.

        Returns each array's format, size and error, or None if it was copied.
        """
        limits = _limits(memory, threads, overwrite)
        source, out = os.path.expanduser(source), os.path.expanduser(out)
        if not isinstance(rules, Mapping | None):
            raise KindError(f"rules must map patterns to formats, unlike {rules!r}")
        texts = [f"{pattern}={format}" for pattern, format in (rules or {}).items()]
        imatrix = None if imatrix is None else os.path.expanduser(imatrix)
        arrays, warnings = self._recipe.quantize_model((source, None), out, texts, imatrix, limits)
        for warning in warnings:
            warn_if_inaccurate(warning)
        return dict(json.loads(arrays))

    def from_packed(
        self, packed: Any, shape: Sequence[int], dtype: DTypeLike = "float32"
    ) -> QuantizedTensor:
        """A tensor from the bytes of its codes, as `packed` gives them, with the given scales.

        >>> es.Quantizer("int4", scales=0.5).from_packed(b"\\xe1", [2]).dequantize()
        array([ 0.5, -1. ], dtype=float32)
        """
        if any(operator.index(extent) < 0 for extent in shape):
            raise RequestError(f"the shape {shape} cannot be negative")
        return QuantizedTensor(
            self._recipe.adopt(memoryview(packed).tobytes(), shape, name_of(dtype))
        )


def quantize(
    values: Any,
    format: str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    memory: int | str | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    **options: Any,
) -> QuantizedTensor:
    """Quantizes any operand, also one that is quantized already. `Quantizer` has the options.

    With `out`, the result streams into that location within `memory`. For all the arrays of a
    file, use `Quantizer.write_model`.

    >>> weights = np.random.default_rng(0).standard_normal((64, 256), "float32")
    >>> es.quantize(weights, "int4", per="block:32").nbytes
    9216
    >>> es.quantize(weights, rtol=0.05).error <= 0.05
    True
    """
    if options.get("activations") is not None:
        limits = _limits(memory, threads, overwrite)
        options["activations"] = _calibrated(options["activations"], limits)
    quantizer = Quantizer(format, **options)
    return quantizer(values, out, memory=memory, threads=threads, overwrite=overwrite)
