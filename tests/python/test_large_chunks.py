"""Zarr chunks in zstd that are too large to fetch at once, and so are decoded in pieces."""

from pathlib import Path

import numpy as np
import pytest
import zarr

import einstream as es
from references import MIB, assert_close, sample


@pytest.mark.parametrize(
    "options",
    [{}, {"shards": (600, 400)}, {"zarr_format": 2}, {"zarr_format": 2, "order": "F"}],
    ids=str,
)
def test_whole_chunks_edges_and_slices_have_zarrs_values(rng, options):
    values = sample(rng, (700, 500))
    zarr.create_array("a.zarr", data=values, chunks=(300, 400), **options)
    stored = es.open("a.zarr")
    np.testing.assert_array_equal(stored.compute(), values)
    np.testing.assert_array_equal(stored[250:650, 390:410].compute(), values[250:650, 390:410])


def test_the_budget_needs_no_room_for_a_chunk_as_it_is_stored(rng):
    values = sample(rng, (2048, 1024))
    zarr.create_array("a.zarr", data=values, chunks=(1024, 1024))
    # A chunk has 8 MiB, and hardly less as it is stored.
    plan = es.plan("ij->j", "a.zarr", memory=12 * MIB)
    assert_close(plan.run(), values.sum(axis=0))
    assert plan.report["peak_memory"] <= 12 * MIB


@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: data + bytes(9)])
def test_a_damaged_chunk_is_named(rng, change):
    zarr.create_array("a.zarr", data=sample(rng, (600, 400)), chunks=(300, 400))
    chunk = Path("a.zarr/c/1/0")
    chunk.write_bytes(change(chunk.read_bytes()))
    with pytest.raises(es.Error, match="c/1/0 is damaged"):
        es.einsum("ij->j", "a.zarr")
