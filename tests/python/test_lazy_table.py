"""The manual's table of what stays lazy is true and complete, and the rest says what it does."""

import operator
import re
import warnings

import numpy as np
import pytest

import einstream as es
from einstream import _functions
from references import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SECTION = (ROOT / "docs/numpy.md").read_text("utf-8").split("## What stays lazy")[1].split("## ")[0]
LISTED = re.findall(r"`([\w.]+)`", "".join(re.findall(r"^\|.*", SECTION, re.MULTILINE)))

# The arguments of the functions that need more than their arrays.
ARGUMENTS = {
    "astype": lambda x: (x, "int16"),
    "where": lambda x: (x, x, 2),
    "clip": lambda x: (x, 0.5, 2),
    "einsum": lambda x: ("ij,jk", x, x),
    "reshape": lambda x: (x, (2, -1)),
    "expand_dims": lambda x: (x, 1),
    "broadcast_to": lambda x: (x, (2, 4, 4)),
    "take": lambda x: (x, [3, 0, 3], 1),
    "compress": lambda x: ([True, False, True], x, 0),
    **dict.fromkeys(["swapaxes", "moveaxis"], lambda x: (x, 0, 1)),
    **dict.fromkeys(["roll", "repeat", "pad", "full_like", "split"], lambda x: (x, 2)),
    **dict.fromkeys(["concatenate", "stack", "vstack", "hstack"], lambda x: ([x, x.T],)),
    **dict.fromkeys(
        ["isclose", "dot", "vdot", "inner", "outer", "tensordot", "broadcast_arrays"],
        lambda x: (x, x.T),
    ),
}
# What gives a Tensor for a plain one. Programs rely on both this and the contrary.
GIVE_TENSORS = [
    "add",
    "subtract",
    "multiply",
    "divide",
    "power",
    "negative",
    "absolute",
    "conjugate",
    "exp",
    "sqrt",
    "matmul",
    "sum",
    "mean",
    "min",
    "max",
    "amin",
    "amax",
    "transpose",
    "moveaxis",
    "flip",
]


def call(name, x):
    function = operator.attrgetter(name)(np)
    default = lambda x: (x, x.T)[: getattr(function, "nin", 1)]
    results = function(*ARGUMENTS.get(name, default)(x))
    return results if isinstance(results, (tuple, list)) else [results]


def values_for(name, rng):
    values = rng.uniform(-2, 3, (4, 4))
    if "nan" in name or name in ("fmax", "fmin"):
        values[1, 2] = np.nan
    return values.astype("int32") if name.startswith(("bitwise", "invert")) else values


def check(name, found, expected):
    assert (found.shape, found.dtype) == (np.shape(expected), np.asarray(expected).dtype)
    if name != "empty_like":
        np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float), 1e-12)


@pytest.mark.parametrize("name", LISTED)
def test_a_listed_function_reads_nothing_until_it_is_computed(name, rng):
    values, boxes = values_for(name, rng), []
    source = es.from_function(lambda box: boxes.append(box) or values[box], (4, 4), values.dtype)
    results = call(name, es.asarray(source))
    assert not boxes
    for found, expected in zip(results, call(name, values), strict=True):
        assert isinstance(found, es.Array)
        check(name, found, expected)


@pytest.mark.parametrize("name", LISTED)
def test_a_plain_tensor_gives_numpys_arrays(name, rng):
    values = values_for(name, rng)
    for found, expected in zip(call(name, es.open(values)), call(name, values), strict=True):
        assert type(found) is (es.Tensor if name in GIVE_TENSORS else type(expected))
        check(name, found, expected)


def test_all_that_is_lazy_is_listed():
    def is_lazy(ufunc):
        for dtype in ("float64", "int64"):
            x = es.asarray(np.ones((2, 2), dtype))
            try:
                return isinstance(ufunc(*[x] * ufunc.nin), es.Array)
            except (TypeError, ValueError):
                continue
        return False

    ufuncs = {
        own.__name__ for own in vars(np).values() if isinstance(own, np.ufunc) and is_lazy(own)
    }
    assert {*ufuncs, *_functions.LAZY} - {*LISTED} == {"allclose", "array_equal"}


@pytest.fixture
def large(rng):
    values = rng.standard_normal((1024, 1024))
    np.save("large.npy", values)
    return values


@pytest.mark.parametrize("opened", [es.open, es.asarray])
def test_a_function_that_holds_much_says_so(opened, large):
    x = opened("large.npy")
    with (
        es.config(memory="16MiB"),
        pytest.warns(es.MemoryWarning, match="numpy.median.*asarray") as said,
    ):
        assert np.median(x) == np.median(large)
    assert said[0].filename == __file__
    with es.config(memory="4MiB"), pytest.raises(MemoryError, match="numpy.sort.*8.0 MiB.*asarray"):
        np.sort(x)


def test_a_plain_tensor_is_streamed(large):
    x = es.open("large.npy")
    with es.config(memory="4MiB"), warnings.catch_warnings():
        warnings.simplefilter("error")
        np.testing.assert_allclose(np.nanstd(x, axis=0), large.std(axis=0))
        np.testing.assert_allclose(np.dot(x, large[0]), large @ large[0], atol=1e-10)
        assert np.argmax(x) == large.argmax()
        assert large[5, 7] in x
        assert np.allclose(x, large)
        with pytest.raises(MemoryError, match="numpy.log.*asarray"):
            np.log(x)


def test_what_would_change_a_copy_is_refused():
    x = es.asarray(np.zeros((3, 3)))
    for change in (lambda: np.fill_diagonal(x, 1), lambda: np.add.at(x, 0, 1)):
        with pytest.raises(TypeError, match="no lazy form"):
            change()
