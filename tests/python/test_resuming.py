"""`resume=True`, after a run that an operand's exception stopped."""

import os
import time

import numpy as np
import pytest

import einstream as es
from references import assert_close, folder_contents, sample

SIDE = 512
SETTINGS = {"memory": "1MiB", "threads": 2}
OUTPUTS = {
    "npy": {"out": "c.npy"},
    "hdf5": {"out": "c.h5:/C"},
    "hdf5-gzip": {"out": "c.h5:/C", "chunks": (64, 64), "compress": "gzip"},
    "zarr": {"out": "c.zarr", "chunks": (64, 64)},
    "safetensors": {"out": "c.safetensors:C"},
}


class UnavailableError(Exception):
    pass


class Function:
    """An operand that counts its calls, and may pause in each and fail from one on."""

    def __init__(self, values, fails_at=None, seconds=0):
        self.values, self.fails_at, self.seconds = values, fails_at, seconds
        self.boxes = []
        self.tensor = es.from_function(self.compute, values.shape, values.dtype)

    def compute(self, box):
        if self.fails_at is not None and len(self.boxes) >= self.fails_at:
            raise UnavailableError
        self.boxes.append(box)
        time.sleep(self.seconds)
        return self.values[box]


def product(a, b, **options):
    """The result's bits, and the report."""
    plan = es.plan("ik,kj->ij", a, b, **SETTINGS | options)
    return np.asarray(plan.run()).tobytes(), plan.report


def hidden():
    return [name for name in os.listdir() if name.startswith(".") and "receipts" not in name]


def stop_midway(a, b, **options):
    """Leaves the journal of a run that failed, and returns the bits of an unbroken one."""
    os.mkdir("whole")
    whole, unbroken = Function(a), options | {"out": f"whole/{options['out']}"}
    if "beta" in options:
        for out in (options["out"], unbroken["out"]):
            es.einsum("ij->ij", b, out=out)
    bits, _ = product(whole.tensor, b, **unbroken)
    with pytest.raises(UnavailableError):
        product(Function(a, len(whole.boxes) * 3 // 4).tensor, b, **options)
    return bits


@pytest.fixture
def a(rng):
    return sample(rng, (SIDE, SIDE))


@pytest.fixture
def b(rng):
    return sample(rng, (SIDE, SIDE))


@pytest.mark.parametrize("kind", OUTPUTS)
def test_finished_tiles_are_reused(a, b, kind):
    options = OUTPUTS[kind] | {"resume": True}
    bits = stop_midway(a, b, **options)
    assert not os.path.exists(options["out"].split(":")[0])
    found, report = product(Function(a).tensor, b.copy(), **options)
    assert found == bits
    assert_close(np.frombuffer(found).reshape(a.shape), a @ b)
    assert report["tiles_reused"] > 0
    assert report["flops"] < 2 * SIDE**3
    assert hidden() == []


@pytest.mark.parametrize("out", ["c.npy", "c.h5:/C", "c.zarr", "c.safetensors:C"])
def test_beta_is_applied_once(rng, out):
    a, b = sample(rng, (SIDE, SIDE)), sample(rng, (SIDE, SIDE))
    options = {
        "out": out,
        "beta": 0.5,
        "resume": True,
        "memory": "8MiB" if "zarr" in out else "1MiB",
    }
    bits = stop_midway(a, b, **options)
    np.testing.assert_array_equal(es.open(out), b)
    for _ in range(2):
        assert product(Function(a).tensor, b, **options)[0] == bits
    assert_close(es.open(out), a @ b + 0.5 * b)


def test_a_finished_job_on_other_values_is_another_job(a, b):
    np.save("c.npy", np.zeros_like(a))
    for left in [a, a, 2 * a]:
        product(left, b, out="c.npy", beta=1, resume=True)
    assert_close(np.load("c.npy"), 3 * (a @ b))


@pytest.mark.parametrize("change", ["one element", "transposed", "reversed"])
def test_a_changed_operand_in_memory_is_refused(a, b, change):
    bits = stop_midway(a, b, out="c.npy", resume=True)
    other = {"one element": b.copy(), "transposed": b.T, "reversed": b[::-1]}[change]
    if change == "one element":
        other[-1, -1] = np.nextafter(other[-1, -1], 2)
    before = folder_contents(".")
    with pytest.raises(ValueError, match="leave out resume=True"):
        product(Function(a).tensor, other, out="c.npy", resume=True)
    assert folder_contents(".") == before
    assert product(Function(a).tensor, b, out="c.npy", resume=True)[0] == bits


def test_a_function_has_no_journal_unless_asked(a, b):
    bits = stop_midway(a, b, out="c.npy")
    assert hidden() == []
    found, report = product(Function(a).tensor, b, out="c.npy", resume=True)
    assert (found == bits, report["tiles_reused"]) == (True, 0)


def test_other_settings_follow_the_journal(a, b):
    bits = stop_midway(a, b, out="c.npy", resume=True)
    with pytest.raises(MemoryError, match="memory="):
        product(Function(a).tensor, b, out="c.npy", resume=True, memory="600KiB")
    found, report = product(Function(a).tensor, b, out="c.npy", resume=True, memory="1GiB")
    assert (found == bits, report["tiles_reused"] > 0) == (True, True)


@pytest.mark.parametrize("damage", [None, "flipped", "lost"])
def test_a_long_sum_goes_on_from_its_partial_sum(rng, damage):
    a, b = sample(rng, (16, 40_000)), sample(rng, (40_000, 16))
    whole = Function(a)
    bits, _ = product(whole.tensor, b, out="whole.npy")
    calls = len(whole.boxes) * 3 // 4
    # A sum is saved every quarter of a second, so this one has been twice or more.
    with pytest.raises(UnavailableError):
        product(Function(a, calls, seconds=1 / calls).tensor, b, out="c.npy", resume=True)
    sums = ".c.npy.einstream-sums"
    if damage == "flipped":
        (np.fromfile(sums, "u1") ^ 1).tofile(sums)
    elif damage == "lost":
        os.remove(sums)

    rest = Function(a)
    found, report = product(rest.tensor, b, out="c.npy", resume=True)
    assert found == bits
    assert report["tiles_reused"] == (damage is None)
    assert (len(rest.boxes) < len(whole.boxes)) == (damage is None)
    assert hidden() == []


def test_a_lazy_expression_with_a_spill(a, b):
    # From memory, a fast processor would rather compute the middle again.
    np.save("b.npy", b)

    def expression(function):
        middle = abs(es.open("b.npy") @ es.open("b.npy"))
        return function.tensor @ middle + middle.T

    whole = Function(a)
    plan = expression(whole).plan(out="whole.npy", **SETTINGS)
    assert "in scratch" in str(plan)
    plan.run()
    options = {"out": "c.npy", "resume": True, **SETTINGS}
    with pytest.raises(UnavailableError):
        expression(Function(a, len(whole.boxes) * 3 // 4)).compute(**options)
    plan = expression(Function(a)).plan(**options)
    np.testing.assert_array_equal(plan.run(), np.load("whole.npy"))
    assert plan.report["tiles_reused"] > 0
