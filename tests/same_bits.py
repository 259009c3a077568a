"""Prints a line for each of many seeded jobs: hashes of its result and of its plan.

Two builds that print the same lines on one machine compute the same bits by the same plans, which
is what a change that only rearranges code must show. `scripts/compare-builds` compares two.
"""

import hashlib
import os
import tempfile
import warnings

import h5py
import numpy as np
import zarr

import einstream as es

EXPRESSIONS = [
    "ik,kj->ij",
    "ki,jk->ji",
    "bik,bkj->bij",
    "ik,jk,jl->il",
    "ik,k->i",
    "ibk->kib",
    "ibk->b",
    "ij,ij->",
    "iik,kj->ij",
    "ibkc,kj,cl->ljib",
    "ik,kj,jl,li->",
]
TYPES = ["f8", "f8", "f4", "c16", "c8", "f2", "i1", "i4"]
RUNGS = ["f64", "f32", "int16", "f16", "bf16", "int8", "fp8", "int4"]
FORMATS = ["int8", "uint8", "int4", "nf4", "fp8_e4m3", "mxfp4", "log8", "binary", "int16"]
COUNTS = ["flops", "bytes_read", "bytes_written", "tiles_skipped", "retries", "error_estimate"]


def digest(value):
    data = value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()
    return hashlib.sha256(data).hexdigest()[:12]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def values(rng, shape, dtype):
    real = rng.standard_normal(shape)
    if dtype[0] == "c":
        return (real + 1j * rng.standard_normal(shape)).astype(dtype)
    return (20 * real if dtype[0] == "i" else real).astype(dtype)


def stored(rng, array, name):
    """`array` in memory in some layout, or in some kind of file, perhaps with absent chunks."""
    kind = pick(rng, ["C", "C", "F", "reversed", "npy", "h5", "sparse", "zarr"])
    chunks = tuple(int(rng.integers(extent // 4 + 1, extent + 1)) for extent in array.shape)
    if kind in ("C", "F"):
        return np.asarray(array, order=kind)
    if kind == "reversed":
        return array[::-1]
    if kind == "npy":
        np.save(f"{name}.npy", array)
    elif kind == "zarr":
        zarr.create_array(f"{name}.zarr", data=array, chunks=chunks)
    else:
        with h5py.File(f"{name}.{kind}.h5", "w") as file:
            dataset = file.create_dataset("x", array.shape, array.dtype, chunks=chunks)
            rows = slice(chunks[0] if kind == "sparse" else None)
            dataset[rows] = array[rows]
        return f"{name}.{kind}.h5"
    return f"{name}.{kind}"


def operands_of(rng, expression, dtype):
    terms = expression.split("->")[0].split(",")
    longest = {1: 600, 2: 500, 3: 90, 4: 30}[max(map(len, terms))]
    extents = {letter: int(rng.integers(1, longest)) for letter in "ijklbc"}
    arrays = [values(rng, [extents[letter] for letter in term], dtype) for term in terms]
    return [stored(rng, array, f"operand{at}") for at, array in enumerate(arrays)]


def limits(rng):
    return {
        "memory": pick(rng, ["1MiB", "3MiB", "8MiB", "1GiB"]),
        "threads": pick(rng, [1, 2, 2, 5]),
        "backend": pick(rng, es.backends()),
        "out": pick(rng, [None, None, "out.npy", "out.h5", "out.zarr"]),
    }


def outcome(plan):
    result = np.asarray(plan.run())
    return result, (repr(plan), [plan.report[key] for key in COUNTS])


def einsum(rng):
    expression = pick(rng, EXPRESSIONS)
    return outcome(
        es.plan(expression, *operands_of(rng, expression, pick(rng, TYPES)), **limits(rng))
    )


def forced_precision(rng):
    expression = pick(rng, EXPRESSIONS[:4])
    operands = operands_of(rng, expression, pick(rng, TYPES[:5]))
    return outcome(es.plan(expression, *operands, precision=pick(rng, RUNGS), **limits(rng)))


def tolerance(rng):
    a = values(rng, (700, 600), pick(rng, ["f8", "f8", "f4"]))
    a[: rng.integers(100)] *= 10.0 ** rng.integers(4)
    left, right = es.open(stored(rng, a, "a")), es.open(values(rng, (600, 800), "f8"))
    result = pick(rng, [left @ right, 2 * (left @ right) - 1, abs(left @ right).sqrt()])
    options = {**limits(rng), "memory": pick(rng, ["12MiB", "1GiB"])}
    return outcome(result.plan(rtol=10.0 ** -rng.uniform(0.5, 13), **options))


def graph(rng):
    a, b = map(es.open, operands_of(rng, "ij,ij->", pick(rng, TYPES[:6])))
    for _ in range(rng.integers(1, 5)):
        steps = [
            a + b,
            a * b,
            a - 2,
            a / (abs(b) + 1),
            (a / 8).exp(),
            abs(a).sqrt(),
            a.conj(),
            a**2,
        ]
        a = pick(rng, steps)
    ends = [a, a.T, a.sum(0), a.mean(1), abs(a).max(), a.norm(), a @ b.T, a[::2].reshape(-1)]
    return outcome(pick(rng, ends).plan(**limits(rng)))


def large_plan(rng):
    """Only planned, so the arrays can be large."""
    shape = (pick(rng, [300, 1000, 5000, 30000]), pick(rng, [64, 300, 1000, 5000]))
    dtype = pick(rng, TYPES)
    a, b = (es.from_function(np.empty, shape, dtype) for _ in range(2))
    results = [abs(a), a * b, a.sum(0), a.norm(axis=1), a.T, a @ b.T, a @ a.T, a @ b.T @ a]
    memory = pick(rng, ["1MiB", "2MiB", "8MiB", "64MiB", "1GiB"])
    plan = pick(rng, results).plan("out.npy", memory=memory, threads=pick(rng, [1, 2, 8]))
    return None, repr(plan)


def shards(rng):
    expression = pick(rng, EXPRESSIONS)
    operands = operands_of(rng, expression, "f8")
    options = {"out": pick(rng, ["out.h5", "out.zarr"]), "rtol": pick(rng, [None, 1e-4])}
    plans = [es.plan(expression, *operands, shard=(at, 3), **options) for at in range(3)]
    results = [plan.run() for plan in plans]
    return np.asarray(results[-1]), list(map(repr, plans))


def gradients(rng):
    expression = pick(rng, EXPRESSIONS)
    operands = operands_of(rng, expression, pick(rng, ["f8", "c16"]))
    cotangent = values(rng, es.einsum(expression, *operands, lazy=True).shape, "f8")
    found = es.vjp(expression, *operands, cotangent=cotangent)
    return np.concatenate([np.ravel(gradient) for gradient in found]), None


def quantized(rng):
    weights = stored(rng, values(rng, (int(rng.integers(1, 400)), 512), "f4"), "weights")
    scheme = pick(rng, [{"format": name} for name in FORMATS] + [{"bits": 4.5}, {"rtol": 0.02}])
    if scheme.get("format") in ("int8", "uint8", "int4"):
        scheme["per"] = pick(rng, ["tensor", "axis:0", "axis:1", "block:32"])
    codes = es.quantize(weights, memory=pick(rng, ["4MiB", "1GiB"]), **scheme)
    rows = values(rng, (pick(rng, [1, 8, 70]), 512), "f4")
    return outcome(es.plan("bk,nk->bn", rows, codes, precision=pick(rng, [None, "int8"])))


def convolution(rng):
    dtype, groups = pick(rng, ["f4", "f8"]), pick(rng, [1, 2])
    images = values(rng, (int(rng.integers(1, 4)), 16, 21, 17), dtype)
    filters = values(rng, (24, 16 // groups, *pick(rng, [(1, 1), (3, 3), (2, 5)])), dtype)
    layer = {"stride": pick(rng, [1, 2]), "padding": pick(rng, [0, 1]), "groups": groups}
    bias, precision = values(rng, 24, dtype), pick(rng, [None, "int8"])
    return es.conv2d(images, filters, bias=bias, precision=precision, **layer), None


def export(rng):
    expression = pick(rng, EXPRESSIONS)
    lazy = es.einsum(expression, *operands_of(rng, expression, "f4"), lazy=True)
    plan = (abs(lazy).sqrt() + lazy.exp() / 3).plan(memory="8MiB")
    return None, plan.emit(pick(rng, ["jax", "torch", "stablehlo", "triton", "cuda", "hip"]))


KINDS = {
    einsum: 200,
    forced_precision: 80,
    tolerance: 40,
    graph: 100,
    large_plan: 1000,
    shards: 30,
    gradients: 20,
    quantized: 50,
    convolution: 30,
    export: 30,
}


def main():
    warnings.simplefilter("ignore")
    home = os.getcwd()
    for kind, count in KINDS.items():
        for seed in range(count):
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                try:
                    result, plan = kind(np.random.default_rng([seed, count]))
                    line = f"result {digest(result)} plan {digest(plan)}"
                except es.Error as error:
                    line = f"refused: {error}"
                os.chdir(home)
            print(kind.__name__, seed, line)


if __name__ == "__main__":
    main()
