"""Random programs of numpy's everyday functions, run on numpy's arrays and on einstream's."""

import itertools

import numpy as np
import zarr

import einstream as es

DTYPES = ["float64", "float32", "float32", "int8", "int32", "int64", "uint8", "uint64", "bool"]
DTYPES += ["complex128", "float16"]

# These give the same bits in any correct implementation, so anything may follow them.
EXACT_UNARY = [
    "negative",
    "positive",
    "absolute",
    "sign",
    "floor",
    "ceil",
    "trunc",
    "rint",
    "isnan",
    "isinf",
    "isfinite",
    "logical_not",
    "invert",
    "square",
    "conjugate",
    "real",
    "imag",
    "nan_to_num",
]
EXACT_BINARY = [
    "add",
    "subtract",
    "multiply",
    "maximum",
    "minimum",
    "fmax",
    "fmin",
    "equal",
    "not_equal",
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "logical_and",
    "logical_or",
    "logical_xor",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "floor_divide",
    "remainder",
]
EXACT_REDUCTIONS = [
    "sum",
    "min",
    "max",
    "any",
    "all",
    "argmin",
    "argmax",
    "nansum",
    "nanmin",
    "nanmax",
    "count_nonzero",
]
# These round, so they only end a program.
ROUNDING_UNARY = [
    "exp",
    "expm1",
    "log",
    "log1p",
    "log2",
    "log10",
    "sqrt",
    "sin",
    "cos",
    "tan",
    "arcsin",
    "arccos",
    "arctan",
    "sinh",
    "cosh",
    "tanh",
    "deg2rad",
]
ROUNDING_BINARY = ["divide", "arctan2", "hypot"]
ROUNDING_REDUCTIONS = ["mean", "var", "std", "nanmean", "nanvar", "nanstd", "prod", "nanprod"]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def draw(rng, shape, dtype):
    """Small multiples of a half, whose sums and products are exact, with a few NaN and infinities."""
    dtype = np.dtype(dtype)
    values = rng.integers(0 if dtype.kind in "ub" else -4, 2 if dtype.kind == "b" else 5, shape)
    if dtype.kind == "c":
        return (values + 1j * rng.integers(-2, 3, shape)).astype(dtype)
    if dtype.kind != "f":
        return values.astype(dtype)
    values = np.asarray(values / 2)
    for special in (np.nan, np.inf, -np.inf):
        if rng.random() < (0.5 if np.isnan(special) else 0.1):
            values[rng.random(shape) < 0.08] = special
    return values.astype(dtype)


class Program:
    """A pair of values, numpy's and einstream's, to which steps are applied."""

    def __init__(self, seed, folder=None):
        self.rng = np.random.default_rng(seed)
        self.folder, self.files, self.text = folder, 0, []
        largest = 40 if folder else 9
        shape = tuple(int(n) for n in self.rng.integers(1, largest, self.rng.integers(1, 4)))
        self.expected, self.lazy = self.leaf(shape)

    def leaf(self, shape, dtype=None):
        """In a folder it is stored in odd chunks, of which some are absent."""
        rng = self.rng
        values = draw(rng, shape, dtype or pick(rng, DTYPES))
        self.text.append(f"leaf {shape} {values.dtype}")
        if self.folder is None or not values.size or not shape:
            return values, es.asarray(values)
        chunks = tuple(int(rng.integers(-(-n // 4), n + 1)) for n in shape)
        fill = np.nan if values.dtype.kind == "f" and rng.random() < 0.3 else 0
        for corner in itertools.product(*(range(0, n, c) for n, c in zip(shape, chunks))):
            if rng.random() < 0.4:
                values[tuple(slice(at, at + c) for at, c in zip(corner, chunks))] = fill
        self.files += 1
        path = self.folder / f"{self.files}.zarr"
        zarr.create_array(path, data=values, chunks=chunks, fill_value=fill)
        self.text.append(f"chunks {chunks}, fill {fill}")
        return values, es.asarray(path)

    def partner(self):
        """A number, or an array that broadcasts."""
        rng = self.rng
        if rng.random() < 0.3:
            number = pick(rng, [0, 1, 2, -3, 0.5, True, np.float32(1.5), np.int16(2)])
            self.text.append(f"number {number!r}")
            return number, number
        shape = self.expected.shape[rng.integers(self.expected.ndim + 1) :]
        return self.leaf(tuple(1 if rng.random() < 0.2 else n for n in shape))

    def apply(self, name, function, *others):
        """Takes the step, unless numpy refuses it."""
        try:
            expected = np.asarray(function(self.expected, *(pair[0] for pair in others)))
        except (TypeError, ValueError, OverflowError, IndexError):
            return
        if expected.size > 200_000:
            return
        self.text.append(name)
        lazy = function(self.lazy, *(pair[1] for pair in others))
        # Much has no meaning for complex numbers, and is left to numpy.
        kinds = [np.asarray(value).dtype.kind for value in (self.expected, *(p[0] for p in others))]
        assert isinstance(lazy, es.Array) or "c" in kinds, self.text
        self.expected, self.lazy = expected, es.asarray(lazy)
        assert (self.lazy.shape, self.lazy.dtype) == (expected.shape, expected.dtype), self.text

    def axis(self):
        return int(self.rng.integers(-self.expected.ndim, max(self.expected.ndim, 1)))

    def unary(self, names=EXACT_UNARY):
        name = pick(self.rng, names)
        self.apply(name, getattr(np, name))

    def binary(self, names=EXACT_BINARY):
        name = pick(self.rng, names)
        function, other = getattr(np, name), self.partner()
        if self.rng.random() < 0.5:
            self.apply(name, function, other)
        else:
            self.apply(f"reflected {name}", lambda a, b: function(b, a), other)

    def choose(self):
        self.apply("where", lambda a, c, b: np.where(c, a, b), self.partner(), self.partner())
        self.apply("clip", lambda a: np.clip(a, 0, 3) if a.dtype.kind != "c" else a)

    def reduce(self, names=EXACT_REDUCTIONS):
        name, rng = pick(self.rng, names), self.rng
        axis = pick(rng, [self.axis(), self.axis(), None, (0, -1)]) if self.expected.ndim else None
        keywords = {"axis": axis, "keepdims": bool(rng.random() < 0.3)}
        if name.endswith(("var", "std")):
            keywords["ddof"] = int(rng.integers(2))
        self.apply(f"{name} {keywords}", lambda a: getattr(np, name)(a, **keywords))

    def along(self):
        if not self.expected.ndim:
            return
        axis, rng = self.axis(), self.rng
        shift = int(rng.integers(-5, 6))
        steps = {
            "cumsum": lambda a: np.cumsum(a, axis),
            "nancumsum": lambda a: np.nancumsum(a, axis),
            "diff": lambda a: np.diff(a, axis=axis),
            "flip": lambda a: np.flip(a, axis),
            "roll": lambda a: np.roll(a, shift, axis),
            "repeat": lambda a: np.repeat(a, 2, axis),
            "swapaxes": lambda a: np.swapaxes(a, axis, 0),
            "squeeze": np.squeeze,
            "ravel": np.ravel,
            "pad": lambda a: np.pad(a, (1, 2), constant_values=1),
            "broadcast": lambda a: np.broadcast_to(a, (2, *a.shape)),
            "stack": lambda a: np.stack([a, np.flip(a), a], axis),
        }
        name = pick(rng, list(steps))
        self.apply(f"{name} {axis} {shift}", steps[name])

    def split(self):
        if self.expected.ndim and self.expected.size:
            axis = self.axis() % self.expected.ndim
            shape = list(self.expected.shape)
            factor = pick(self.rng, [n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
            shape[axis : axis + 1] = [factor, -1]
            self.apply(f"reshape {shape}", lambda a: a.reshape(shape))

    def join(self):
        if self.expected.ndim:
            axis, shape = self.axis(), list(self.expected.shape)
            shape[axis] = int(self.rng.integers(0, 6))
            other = self.leaf(tuple(shape))
            self.apply(f"concatenate {axis}", lambda a, b: np.concatenate([a, b, a], axis), other)

    def key(self):
        rng = self.rng

        def item(extent):
            if extent == 0:
                return slice(None)
            return pick(
                rng,
                [
                    slice(None),
                    slice(None),
                    slice(int(rng.integers(extent)), None, pick(rng, [1, 2, -1, -3])),
                    int(rng.integers(-extent, extent)),
                    rng.integers(-extent, extent, pick(rng, [3, 3, (2, 1), 11])),
                    rng.random(extent) < 0.6,
                ],
            )

        items = [item(extent) for extent in self.expected.shape]
        if rng.random() < 0.2:
            items.insert(rng.integers(len(items) + 1), None)
        return tuple(items)

    def index(self):
        key = self.key()
        self.apply(f"index {key}", lambda a: a[key])

    def assign(self):
        key = tuple(slice(1, None) if np.ndim(own) else own for own in self.key())

        def changed(a):
            a = a.copy()
            a[key] = np.flip(a[key])
            a[a == 1] = 0
            return a

        if self.expected.ndim:
            self.apply(f"assign {key}", changed)

    def product(self):
        # BLAS and the engine may each skip a zero, and so differ on infinity times zero.
        if self.expected.ndim and np.isfinite(self.expected).all():
            dtype = pick(self.rng, ["int8", "int64", "complex128"])
            other = self.leaf((self.expected.shape[-1], int(self.rng.integers(1, 9))), dtype)
            function = pick(self.rng, [np.matmul, np.dot, lambda a, b: np.einsum("...i,ij", a, b)])
            self.apply(f"product {function.__name__}", function, other)

    def run(self):
        """Takes some steps, and returns whether the last may have rounded."""
        steps = [self.unary, self.binary, self.binary, self.choose, self.reduce, self.along]
        steps += [self.split, self.join, self.index, self.assign, self.product]
        for _ in range(self.rng.integers(1, 6)):
            pick(self.rng, steps)()
            if not self.is_exact():
                return
        last = self.rng.integers(5)
        if last == 0:
            self.unary(ROUNDING_UNARY)
        elif last == 1 and self.expected.dtype.kind != "c":
            # A zero's sign decides these, and sums do not keep it.
            self.apply("no zeros", lambda a: np.where(a == 0, a.dtype.type(1), a))
            self.binary(ROUNDING_BINARY)
        elif last == 2:
            self.reduce(ROUNDING_REDUCTIONS[: 8 if self.expected.size < 30 else 6])

    def is_exact(self):
        """Whether the values are still few enough bits for further steps to be exact."""
        values = self.expected
        if values.dtype.kind not in "fc":
            return values.size == 0 or abs(values.astype(float)).max() < 200
        finite = abs(values[np.isfinite(values)])
        is_small = finite.max(initial=0) < (8 if values.dtype == np.float16 else 200)
        is_finite = values.dtype.kind == "f" or finite.size == values.size
        return is_small and is_finite and np.all(finite * 4 % 1 == 0)

    def check(self, **options):
        found = np.asarray(self.lazy.compute(**options))
        assert (found.shape, found.dtype) == (self.expected.shape, self.expected.dtype), self.text
        if found.dtype.kind not in "fc":
            np.testing.assert_array_equal(found, self.expected, str(self.text))
            return
        expected = self.expected
        if found.dtype.kind == "c":
            # Which parts of a complex result are NaN and which infinite differs among libraries.
            found, expected = (np.where(np.isfinite(own), own, np.nan) for own in (found, expected))
        tolerance = 100 * float(np.finfo(found.dtype).eps)
        np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=str(self.text))
