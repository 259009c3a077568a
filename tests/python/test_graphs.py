"""Whole graphs of lazy operations: their values at any budget, and how they are fused."""

import h5py
import numpy as np
import pytest

import einstream as es
from expressions import random_chunks
from references import MIB, assert_close, sample

MOST_ELEMENTS = 400_000


def random_index(rng, shape):
    index = []
    for extent in shape:
        low, high = (
            int(rng.integers(0, extent // 4 + 1)),
            extent - int(rng.integers(extent // 4 + 1)),
        )
        choices = [np.s_[:], np.s_[low:high], np.s_[low::2], np.s_[::-1], np.s_[high - 1 :: -3]]
        index.append(low if rng.random() < 0.1 else choices[rng.integers(len(choices))])
    if len(shape) < 4 and rng.random() < 0.15:
        index.insert(rng.integers(len(shape) + 1), None)
    return tuple(index)


def random_factors(rng, size):
    shape = []
    for _ in range(rng.integers(0, 3)):
        divisors = np.flatnonzero(size % np.arange(1, min(size, 500) + 1) == 0) + 1
        shape.append(int(rng.choice(divisors)))
        size //= shape[-1]
    return (*shape, size)


def random_operation(rng, x):
    """Source text for an operation on `x` and `y` that both numpy and einstream understand."""
    axes = tuple(axis for axis in range(x.ndim) if rng.random() < 0.35)
    reduction = rng.choice(["sum", "mean"] + ([] if np.iscomplexobj(x) else ["min", "max"]))
    labels = "abcde"[: x.ndim]
    views = [
        f"x[{random_index(rng, x.shape)}]",
        f"x.transpose({tuple(rng.permutation(x.ndim).tolist())})",
        f"x.reshape({random_factors(rng, x.size)})",
    ]
    maps = ["-x", "abs(x)", "x.conj()", "np.exp(x)", "np.sqrt(abs(x) + 0.25)", "x ** 2", "0.5 - x"]
    maps += ["x * (0.5 - 0.25j)", "x.astype('complex128')", "(abs(x) + 0.5) ** -1.5"]
    pairs = ["x + y", "x - y", "x * y", "x / (abs(y) + 0.5)", "x * y.T", "x + x[::-1]"]
    sums = [
        f"x.{reduction}(axis={axes}, keepdims={rng.random() < 0.5})",
        f"x - x.{reduction}(axis={axes}, keepdims=True)",
    ]
    products = ["x @ y", "x @ y.T", "x.T @ y", f"einsum('{labels},{labels}->{labels[1:]}', x, y)"]
    family = [views, maps, pairs, sums, products][rng.integers(5)]
    return family[rng.integers(len(family))]


def result_size(text, x, y):
    """The size of a product or a broadcast, found without making it."""
    if "y" not in text.replace("astype", ""):
        return x.size
    x, y = (x.T if "x.T" in text else x), (y.T if "y.T" in text else y)
    if "@" in text:
        return x.size * y.size // max(x.shape[-1:] or [1]) ** 2
    return np.prod(np.broadcast_shapes(x.shape, y.shape))


def random_graph(rng, arrays, tensors):
    """A lazy tensor of a dozen operations, and its values. Each node may be used many times."""
    nodes = list(zip(arrays, tensors))
    lazy = {"np": np, "einsum": lambda *args: es.einsum(*args, lazy=True)}
    eager = {"np": np, "einsum": np.einsum}
    while len(nodes) < len(arrays) + 12:
        first = len(nodes) - 1 if rng.random() < 0.8 else rng.integers(len(nodes))
        second = rng.integers(len(nodes))
        (x, lazy_x), (y, lazy_y) = nodes[first], nodes[second]
        text = random_operation(rng, x)
        try:
            if result_size(text, x, y) > MOST_ELEMENTS:
                continue
            values = np.asarray(eval(text, eager, {"x": x, "y": y}))
        except (ValueError, IndexError):
            continue
        if values.size < 50 or values.size > MOST_ELEMENTS:
            continue
        # Values near 1 keep rounding errors from growing.
        if (largest := float(np.abs(values).max())) > 3:
            text, values = f"({text}) / {largest}", values / largest
        print(f"{len(nodes)}: {text} with x = {first}, y = {second}: {values.shape}")
        tensor = eval(text, lazy, {"x": lazy_x, "y": lazy_y})
        assert (tensor.shape, tensor.dtype) == (values.shape, values.dtype)
        nodes.append((values, tensor))
    return nodes[-1]


def stored(rng, arrays):
    with h5py.File("inputs.h5", "w") as file:
        for number, values in enumerate(arrays):
            chunks, compression = random_chunks(rng, values.shape, 100), [None, 1][rng.integers(2)]
            file.create_dataset(str(number), data=values, chunks=chunks, compression=compression)
    return [es.open("inputs.h5", str(number)) for number in range(len(arrays))]


def random_inputs(rng):
    m, n = rng.choice([48, 90, 126, 210], 2)
    return [sample(rng, shape) for shape in [(n,), (m, 1), (n, n), (3, m, n), (m, n), (m, n)]]


@pytest.mark.parametrize("seed", range(150))
def test_random_graph_in_memory(seed):
    rng = np.random.default_rng(seed)
    arrays = random_inputs(rng)
    expected, tensor = random_graph(rng, arrays, map(es.open, arrays))
    for backend in es.backends():
        got = tensor.compute(backend=backend, threads=int(rng.choice([1, 3])))
        np.testing.assert_allclose(got, expected, rtol=0, atol=1e-9, strict=True)


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_random_graph_from_files_in_the_least_memory(seed, least):
    rng = np.random.default_rng(seed)
    arrays = random_inputs(rng)
    expected, tensor = random_graph(rng, arrays, stored(rng, arrays))
    options = {"out": "out.npy", "backend": str(rng.choice(es.backends())), "threads": 2}
    budget = least(tensor, **options)
    plan = tensor.plan(memory=budget, **options)
    plan.run()
    np.testing.assert_allclose(np.load("out.npy"), expected, rtol=0, atol=1e-9, strict=True)
    assert plan.report["peak_memory"] <= plan.peak_memory <= budget


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y * y + y,
        lambda y: y + y.T,
        lambda y: y - y.mean(axis=0),
        lambda y: y[1:] - y[:-1],
    ],
)
def test_a_shared_product_is_computed_once(rng, use):
    n = 300
    a, b = sample(rng, (n, n)), sample(rng, (n, n))
    plan = use(es.open(a) @ b).plan()
    assert plan.flops < 1.1 * 2 * n**3
    assert_close(plan.run(), use(a @ b))


def test_sharing_does_not_grow_exponentially(rng):
    x = es.open(values := sample(rng, 100))
    for _ in range(60):
        x, values = 0.25 * (x * x + x), 0.25 * (values * values + values)
    assert_close(x, values)


@pytest.mark.parametrize(
    ("graph", "most_steps"),
    [
        (lambda a, b, c, d: (a * b + c * d).sum(axis=0), 2),
        (lambda a, b, c, d: np.exp(-abs(a - b)) * np.sqrt(c * c + d * d), 1),
        (lambda a, b, c, d: (abs(a - b) / (2 + c) + d).max(), 2),
    ],
)
def test_element_wise_work_is_fused(rng, graph, most_steps):
    arrays = [sample(rng, (700, 600)) for _ in range(4)]
    for number, values in enumerate(arrays):
        np.save(f"{number}.npy", values)
    expected = graph(*arrays)
    plan = graph(*(es.open(f"{number}.npy") for number in range(4))).plan(out="o.npy", memory=MIB)
    assert len(plan.steps) <= most_steps
    assert_close(plan.run(), expected)
    assert plan.report["bytes_read"] == pytest.approx(4 * arrays[0].nbytes, rel=0.02)
    assert plan.report["bytes_written"] <= expected.nbytes + 4096


def test_work_around_a_product_spills_nothing(rng):
    a, b, w = sample(rng, (1100, 60)), sample(rng, (60, 1000)), sample(rng, 1000)
    y = es.einsum("ik,kj->ij", es.open(a).exp(), 0.5 * es.open(b), lazy=True)
    plan = (abs(y) * w).sum().plan(memory="2MiB")
    assert len(plan.steps) <= 3
    assert_close(plan.run(), (abs(np.exp(a) @ (0.5 * b)) * w).sum(), 1e-10)
    assert plan.report["bytes_written"] == 0


def test_a_slice_reads_little(rng):
    np.save("a.npy", values := sample(rng, (1000, 1000)))
    plan = (es.open("a.npy") * 0.5 + 1)[500:510].plan()
    assert_close(plan.run(), values[500:510] * 0.5 + 1)
    assert plan.report["bytes_read"] < values.nbytes / 10


def test_a_long_chain(python):
    # In a process of its own, as a walk that recurses would overflow the stack.
    script = """
    import numpy as np
    import einstream as es
    x = es.open(np.array([0.25, 0.5]))
    for _ in range(5000):
        x = x + 1
    assert len(repr(x)) < 1000
    print(np.asarray(x).tolist())
    del x
    """
    assert python(script) == "[5000.25, 5000.5]"


@pytest.mark.parametrize("symmetry", ["s4", "s8"])
def test_mp2_energy_of_water_from_packed_integrals(water, symmetry, least):
    with h5py.File("water.h5", "w") as file:
        file["eri"] = water.integrals(symmetry)
    pairs = es.open("water.h5") if symmetry == "s4" else es.open("water.h5").unpack_tril(0)
    eri, co, cv = pairs.unpack_tril(1).unpack_tril(0), water.occupied, water.virtual
    ovov = es.einsum("pqrs,pi,qa,rj,sb->iajb", eri, co, cv, co, cv, lazy=True)
    gaps = es.open(water.gaps)
    energy = (
        ovov * (2 * ovov - ovov.transpose(0, 3, 2, 1)) / (gaps[:, :, None, None] + gaps)
    ).sum()
    assert float(energy) == pytest.approx(water.energy, abs=1e-9)

    budget = least(energy, out="energy.npy", threads=2)
    assert budget < 8 * np.prod(eri.shape)
    energy.compute(out="energy.npy", threads=2, memory=budget)
    assert float(np.load("energy.npy")) == pytest.approx(water.energy, abs=1e-9)
