"""Fixtures for the tests of both the command and the package."""

import os
import tempfile
import types
import zlib

import numpy as np
import pytest

from skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

pytest.register_assert_rewrite("command", "references", "snapshot")

# The user's own settings and cache stay out of the tests, and of the commands that they run.
_HOME = tempfile.TemporaryDirectory()
os.environ.update(XDG_CONFIG_HOME=_HOME.name, XDG_CACHE_HOME=_HOME.name)
for _name in [name for name in os.environ if name.startswith("EINSTREAM_")]:
    del os.environ[_name]

_OMP_NUM_THREADS = os.environ.get("OMP_NUM_THREADS")


@pytest.fixture(autouse=True, scope="module")
def threads_as_at_the_start():
    """Starting a Dask cluster sets this variable to 1, which would change later files' plans."""
    os.environ.pop("OMP_NUM_THREADS", None)
    if _OMP_NUM_THREADS is not None:
        os.environ["OMP_NUM_THREADS"] = _OMP_NUM_THREADS


@pytest.fixture
def rng(request):
    """A generator that is seeded by the test's name."""
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty working directory for each test."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    """A folder for the user's settings and cache, which this test alone has."""
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(path / "config"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(path / "cache"))
    (path / "config" / "einstream").mkdir(parents=True)
    return path


@pytest.fixture(scope="session")
def water():
    """Water in cc-pVDZ: its integrals and orbitals, and PySCF's MP2 correlation energy."""
    pytest.importorskip("pyscf")
    from pyscf import gto, mp, scf

    atoms = "O 0 0 0.1173; H 0 0.7572 -0.4692; H 0 -0.7572 -0.4692"
    molecule = gto.M(atom=atoms, basis="cc-pvdz", verbose=0)
    field = scf.RHF(molecule).run(conv_tol=1e-12)
    occupied = molecule.nelectron // 2
    return types.SimpleNamespace(
        integrals=lambda symmetry: molecule.intor("int2e", aosym=symmetry),
        occupied=field.mo_coeff[:, :occupied],
        virtual=field.mo_coeff[:, occupied:],
        gaps=field.mo_energy[:occupied, None] - field.mo_energy[None, occupied:],
        energy=mp.MP2(field).kernel()[0],
    )
