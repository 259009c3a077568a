"""What the package says about itself: examples, reprs, types and imports."""

import doctest
import importlib
import pkgutil
from pathlib import Path

import numpy as np
import pytest

import einstream as es


def test_the_examples_in_docstrings():
    names = [module.name for module in pkgutil.walk_packages(es.__path__, "einstream.")]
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
