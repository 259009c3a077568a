"""What the package says about itself: examples, reprs, types and imports."""

import doctest
import importlib
import pkgutil
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import einstream as es


def test_the_examples_in_docstrings():
    names = [module.name for module in pkgutil.walk_packages(es.__path__, "einstream.")]
    names.remove("einstream._torch_layers")  # It needs PyTorch, and has no examples.
    modules = [
        es,
        *(importlib.import_module(name) for name in names if name.startswith("einstream._")),
    ]
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    results = [
        doctest.testmod(module, extraglobs={"es": es, "np": np}, optionflags=flags, verbose=False)
        for module in modules
    ]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 0


@pytest.mark.parametrize("name", es.__all__)
def test_everything_public_is_documented(name):
    assert getattr(es, name).__doc__


def test_the_repr_of_a_tensor_computes_nothing():
    boxes = []
    text = repr(es.from_function(boxes.append, (123, 457), "float32") * 2)
    assert all(word in text for word in ["Tensor", "123", "457", "float32"]), text
    assert boxes == []


def test_the_reprs_of_a_stored_tensor_and_its_plan():
    np.save("a.npy", np.full((12, 34), 0.5))
    assert "a.npy" in repr(es.open("a.npy"))
    text = repr(es.plan("ik,jk->ij", "a.npy", "a.npy")).lower()
    assert all(word in text for word in ["->", "flop", "memory"]), text


def test_backends():
    assert "scalar" in es.backends()


def test_the_package_is_typed():
    assert (Path(es.__file__).parent / "py.typed").is_file()


def test_numpy_is_the_only_dependency(python):
    script = """
    import sys
    sys.modules.update(dict.fromkeys(["h5py", "ml_dtypes", "opt_einsum", "torch", "jax", "zarr"]))
    import einstream as es
    print(es.einsum("i,i->", [0.5, 1.5], [0.5, 0.25]))
    """
    assert python(script) == "0.625"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("chunks", 10), ("chunks", True), ("rtol", "1e-3"), ("precision", np.float32)],
        *[("report", True), ("overwrite", "no"), ("alpha", "2"), ("beta", None), ("shard", "0/2")],
        *[("threads", 1.5), ("client", "x"), ("backend", 2), ("compress", 1), ("memory", [])],
    ],
)
def test_a_keyword_of_the_wrong_type_is_named(name, value):
    with pytest.raises(es.Error, match=f"^{name} must be"):
        es.einsum("i->i", np.ones(3), out="o.zarr", **{name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: es.einsum("i->i", a, memroy=1), "the nearest is 'memory'"),
        (lambda a: es.einsum("i->i", a, dtype="f32"), "casting='same_kind' does"),
        (lambda a: es.einsum("i,i", a, None), "an operand is None"),
        (lambda a: es.einsum("i,i", [a, a[1:]]), "each as an argument"),
        (lambda a: es.einsum("i", {"a": a}), "one of its arrays"),
        (lambda a: es.from_function(lambda box: a[box], 6, "f8"), "shape must be"),
        (lambda a: es.conv2d(a, a, groups=2.0), "groups must be"),
        (lambda a: es.quantize(a, bits="4"), "bits must be"),
        (lambda a: es.open(a).reshape(4, -1), r"\(4, -1\) is not a shape"),
        (lambda a: es.plan("i"), "at least one operand"),
        (lambda a: es.einsum("i", a, casting="any"), "casting must be one of"),
        (lambda a: es.einsum("i", a, order="X"), "order must be"),
        (lambda a: es.einsum("i", a, out=[]), "out must be"),
        (lambda a: es.einsum("i", a, out=np.broadcast_to(a, 6)), "read-only"),
        (lambda a: es.einsum("i", a, out=as_strided(a + 1, [6], [0])), "overlap in memory"),
        (lambda a: es.einsum("i", a, shard=(0, 2)), "needs a file"),
        (lambda a: es.einsum("i", a, shards=2), "needs client="),
        (lambda a: es.einsum("i", a, lazy=True, memory=1), "computes nothing"),
        (lambda a: es.einsum("i,i", a, a, optimize=[(0, 0)]), "distinct operands"),
        (lambda a: es.einsum("i,i", a, a, optimize=3), "optimize must be"),
        (lambda a: es.einsum("i,i", a, a, optimize=dict), r"optimiser of it: dict\(\)"),
        (lambda _: es.plan("ij,jk", (2, 3), (3, 4)), "add shapes=True"),
        (lambda a: es.einsum(a, [["i"]]), "can be hashed"),
        (lambda a: es.open(a.astype(int)) ** -1, "no negative powers"),
        (lambda a: es.from_function(len, [6], "f8", chunks=[2, 2]), "do not suit the shape"),
        (lambda a: es.Calibrator().update(a).ranges("rotated"), "no such range"),
        (lambda _: es.open(f"{__file__}/A"), "named like a.h5:/A"),
        (
            lambda _: es.plan("i", np.ones(2**20), out="o.zarr", chunks=[2**20], memory="1MiB"),
            "smaller chunks=",
        ),
    ],
)
def test_a_slip_is_explained(call, message):
    with pytest.raises(es.Error, match=message):
        call(np.ones(6))
