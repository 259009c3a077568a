"""The main job on real input: a four-index transform of two-electron integrals."""

import h5py
import numpy as np
import pytest

from layouts import load


@pytest.mark.parametrize("storage", [{}, {"chunks": (4, 4, 12, 12), "compression": 1}], ids=str)
def test_mp2_energy_of_water(cli, water, storage, backend):
    integrals = water.integrals("s1")
    with h5py.File("water.h5", "w") as file:
        file.create_dataset("eri", data=integrals, **storage)
        file["co"], file["cv"] = water.occupied, water.virtual
    operands = [f"water.h5:/{name}" for name in ["eri", "co", "cv", "co", "cv"]]
    flags = ["-o", "water.h5:/ovov", "--backend", backend, "--threads", 2]
    report = cli.report("pqrs,pi,qa,rj,sb->iajb", *operands, *flags, least=True)
    assert report["peak_memory"] < integrals.nbytes

    ovov = load("water.h5:/ovov")
    denominators = np.add.outer(water.gaps, water.gaps)
    energy = (ovov * (2 * ovov - ovov.transpose(0, 3, 2, 1)) / denominators).sum()
    assert energy == pytest.approx(water.energy, abs=1e-9)
