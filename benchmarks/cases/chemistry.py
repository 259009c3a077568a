"""Textbook formulas on files under a budget, against the routines that PySCF has for them."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import einstream as es
import h5py
import numpy as np

from benchmarks.harness import MIB, Array, Settings, checked_error, race, timed
from benchmarks.inputs import cached
from benchmarks.rows import Row, cost

AGREEMENT = 1e-10
# Small operands are read too.
READ_MARGIN = 1.02


@dataclass
class Job:
    """One row of the table. Both sides return a tuple of results."""

    name: str
    target: float
    memory_mib: int
    tensors: list[es.Tensor]
    peer_name: str
    peer: Callable[[], Any]
    # The file that may be read `passes` times, and no more.
    streamed: es.Tensor | None = None
    passes: int = 1
    needs_no_scratch: bool = False
    to_file: bool = False


def run(settings: Settings) -> Iterator[Row]:
    # PySCF's own OpenBLAS takes a processor that it does not know for a very old one.
    has_avx512 = "avx512f" in Path("/proc/cpuinfo").read_text()
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX" if has_avx512 else "Haswell"
    try:
        import pyscf.lib  # noqa: F401
    finally:
        del os.environ["OPENBLAS_CORETYPE"]
    for jobs in (four_index_jobs, density_fitted_jobs, triples_jobs):
        for job in jobs(settings):
            if settings.wants(job.name):
                yield from rows_of(settings, job)


def rows_of(settings: Settings, job: Job) -> Iterator[Row]:
    report_path = settings.data / "chemistry-report.json"
    out = settings.data / "chemistry-result.npy"

    def ours(**keywords: Any) -> Any:
        if job.to_file:
            keywords.update(out=[out], overwrite=True)
        return es.compute(*job.tensors, memory=job.memory_mib * MIB, **keywords)

    def our_seconds() -> float:
        out.unlink(missing_ok=True)
        return timed(settings, ours)()

    out.unlink(missing_ok=True)
    for result, expected in zip(ours(report=report_path), job.peer(), strict=True):
        found = np.load(out) if job.to_file else np.asarray(result)
        checked_error(found, np.reshape(expected, found.shape), AGREEMENT, "einstream")
    report = json.loads(report_path.read_text())
    peers = {job.peer_name: timed(settings, job.peer)}
    raced = race(settings, our_seconds, peers, settings.size(512 * MIB, 0))
    yield raced.row(f"{job.name}, {job.memory_mib} MiB", job.target)

    spilled_bytes = report["bytes_written"] - (out.stat().st_size if job.to_file else 0)
    spilled_bytes = max(spilled_bytes, 0)
    if job.streamed is not None:
        file_bytes = job.streamed.size * job.streamed.dtype.itemsize
        # What is spilled is read back once.
        read_bytes = report["bytes_read"] - spilled_bytes
        yield cost(
            "  bytes read", "the file", read_bytes, file_bytes, "bytes", job.passes * READ_MARGIN
        )
    if job.needs_no_scratch:
        yield cost("  bytes spilled", "nothing", spilled_bytes, 0, "bytes", 0)
    out.unlink(missing_ok=True)


def lazy(expression: str, *operands: Any) -> es.Tensor:
    return es.einsum(expression, *operands, lazy=True)


def alkane(carbons: int) -> list[tuple[str, tuple[float, float, float]]]:
    """A zigzag chain, in ångström."""
    atoms = []
    for at in range(carbons):
        side = (-1) ** at
        atoms.append(("C", (1.27 * at, 0.43 * side, 0.0)))
        atoms += [("H", (1.27 * at, 1.07 * side, z)) for z in (-0.88, 0.88)]
    last_side = (-1) ** (carbons - 1)
    return [*atoms, ("H", (-0.9, -0.2, 0.0)), ("H", (1.27 * carbons - 0.37, -0.2 * last_side, 0.0))]


def four_index_jobs(settings: Settings) -> Iterator[Job]:
    from pyscf import ao2mo, cc, gto, lib, scf

    from examples.integrals import MOLECULES

    name = settings.size("benzene", "water")
    molecule = gto.M(atom=MOLECULES[name], basis="cc-pvdz", verbose=0)
    n = molecule.nao
    occupied = molecule.nelectron // 2
    virtual = n - occupied

    def make(path: Path) -> None:
        orbitals = scf.RHF(molecule).run().mo_coeff
        eri = molecule.intor("int2e", aosym="s8")
        with h5py.File(path, "w") as file:
            file["orbitals"] = orbitals
            file["s8"] = eri
            file["s4"] = ao2mo.restore(4, eri, n)
            file["vvvv"] = ao2mo.incore.full(eri, orbitals[:, occupied:])

    path = cached(settings.data / f"{name}-packed.h5", make)
    with h5py.File(path) as file:
        c, s8, s4 = (file[name][:] for name in ("orbitals", "s8", "s4"))
    c_occ, c_vir = c[:, :occupied].copy(), c[:, occupied:].copy()
    stored = {name: es.open(path, name) for name in ("s8", "s4", "vvvv")}
    eri = {name: es.open(path, name, symmetry=name) for name in ("s8", "s4")}

    density = 2 * c_occ @ c_occ.T
    coulomb = lazy("pqrs,rs->pq", eri["s8"], density)
    exchange = lazy("pqrs,qr->ps", eri["s8"], density)
    yield Job(
        "J and K, 8-fold",
        0.5,
        128,
        [coulomb, exchange],
        "dot_eri_dm",
        lambda: scf.hf.dot_eri_dm(s8, density),
        stored["s8"],
    )

    orbitals = (c_occ, c_vir, c_occ, c_vir)
    for symmetry, packed, target, passes in (("s8", s8, 1.0, 2), ("s4", s4, 1.2, 1)):
        yield Job(
            f"(ia|jb), {symmetry[1]}-fold",
            target,
            128,
            [lazy("pqrs,pi,qa,rj,sb->iajb", eri[symmetry], *orbitals)],
            "incore.general",
            lambda packed=packed: [ao2mo.incore.general(packed, orbitals)],
            stored[symmetry],
            passes,
        )

    transformed = lazy("pqrs,pi,qj,rk,sl->ijkl", eri["s4"], c, c, c, c)
    yield Job(
        "full transform, packed",
        1.2,
        128,
        [transformed.pack_tril(2).pack_tril(0)],
        "incore.general",
        lambda: [ao2mo.incore.general(s4, (c, c, c, c))],
        to_file=True,
    )

    pairs = occupied * (occupied + 1) // 2
    t2 = np.random.default_rng(0).standard_normal((pairs, virtual, virtual))
    solver = cc.CCSD(scf.RHF(molecule), mo_coeff=c, mo_occ=np.arange(n) < occupied)

    def ladder() -> list[Array]:
        with lib.H5FileWrap(path, "r") as file:
            return [cc.ccsd._contract_s4vvvv_t2(solver, molecule, file["vvvv"], t2)]

    vvvv = es.open(path, "vvvv", symmetry="s4")
    yield Job("ladder", 1.3, 64, [lazy("xcd,acbd->xab", t2, vvvv)], "_contract_s4vvvv_t2", ladder)


def density_fitted_jobs(settings: Settings) -> Iterator[Job]:
    from pyscf import gto, lib, scf
    from pyscf.mp.dfmp2 import DFMP2

    carbons = settings.size(8, 1)
    molecule = gto.M(atom=alkane(carbons), basis="cc-pvdz", verbose=0)
    solution = scf.RHF(molecule).density_fit()

    def make(path: Path) -> None:
        solution.run()
        with h5py.File(path, "w") as file:
            file["j3c"] = solution.with_df._cderi
            file["orbitals"] = solution.mo_coeff
            file["energies"] = solution.mo_energy

    path = cached(settings.data / f"alkane-{carbons}-fitted.h5", make)
    with h5py.File(path) as file:
        c, energies = file["orbitals"][:], file["energies"][:]
    occupied = molecule.nelectron // 2
    solution.mo_coeff, solution.mo_energy, solution.converged = c, energies, True
    solution.mo_occ = 2.0 * (np.arange(molecule.nao) < occupied)
    solution.with_df._cderi = str(path)
    c_occ, c_vir = c[:, :occupied].copy(), c[:, occupied:].copy()
    stored = es.open(path, "j3c")
    b = stored.unpack_tril(1)

    density = lib.tag_array(c_occ @ c_occ.T, mo_coeff=c, mo_occ=solution.mo_occ / 2)
    coulomb = lazy("Ppq,Prs,rs->pq", b, b, np.asarray(density))
    exchange = lazy("Ppr,ri,Pqs,si->pq", b, c_occ, b, c_occ)
    yield Job(
        "density-fitted J and K",
        1.2,
        64,
        [coulomb, exchange],
        "with_df.get_jk",
        lambda: solution.with_df.get_jk(density, hermi=1),
        stored,
    )

    factor = lazy("Ppq,pi,qa->Pia", b, c_occ, c_vir)
    t = lazy("Pia,Pjb->iajb", factor, factor)
    gap = es.open(energies[:occupied, None] - energies[occupied:])
    energy = (t * (2 * t - t.transpose(0, 3, 2, 1)) / (gap[:, :, None, None] + gap)).sum()
    solver = DFMP2(solution)

    def mp2() -> list[float]:
        return [solver.init_amps(eris=solver.ao2mo(), with_t2=False)[0]]

    yield Job("DF-MP2", 1.3, 128, [energy], "DFMP2", mp2, needs_no_scratch=True)


def triples_jobs(settings: Settings) -> Iterator[Job]:
    from pyscf import cc, gto, lib, scf
    from pyscf.cc import ccsd_t

    o, v = settings.size((10, 40), (3, 6))
    rng = np.random.default_rng(0)
    # Any numbers will do that have the symmetries of integrals and amplitudes.
    factor = rng.standard_normal((20, o + v, o + v))
    factor += factor.transpose(0, 2, 1)
    eri = np.einsum("Ppq,Prs->pqrs", factor, factor, optimize=True) / 100
    ovvv, ovoo, ovov = (eri[:o, o:, x, y].copy() for x, y in _blocks(o))
    t1 = rng.standard_normal((o, v)) / 10
    t2 = rng.standard_normal((o, o, v, v)) / 10
    t2 += t2.transpose(1, 0, 3, 2)
    energies = np.arange(o + v) - o + 0.5

    def permuted(x: es.Tensor) -> Any:
        return sum(x.transpose(*p, *(3 + q for q in p)) for p in permutations(range(3)))

    w = permuted(lazy("iabf,kjcf->ijkabc", ovvv, t2) - lazy("iajm,mkbc->ijkabc", ovoo, t2))
    with_singles = w + 0.5 * permuted(lazy("iajb,kc->ijkabc", ovov, t1))
    even = w.transpose(1, 2, 0, 3, 4, 5) + w.transpose(2, 0, 1, 3, 4, 5)
    odd = sum(w.transpose(*p, 3, 4, 5) for p in [(2, 1, 0), (0, 2, 1), (1, 0, 2)])
    e_occ, e_vir = es.open(energies[:o]), es.open(energies[o:])
    occupied = e_occ[:, None, None] + e_occ[:, None] + e_occ
    virtual = e_vir[:, None, None] + e_vir[:, None] + e_vir
    gaps = occupied[..., None, None, None] - virtual
    energy = (with_singles * (4 * w + even - 2 * odd) / gaps).sum() / 3

    molecule = gto.M(verbose=0)
    solver = cc.CCSD(scf.RHF(molecule), mo_coeff=np.eye(o + v), mo_occ=np.arange(o + v) < o)
    solver.incore_complete = True
    packed = lib.pack_tril(ovvv.reshape(o * v, v, v)).reshape(o, v, -1)
    integrals = SimpleNamespace(
        ovvv=packed,
        get_ovvv=lambda *box: ovvv[box],
        ovoo=ovoo,
        ovov=ovov,
        fock=np.diag(energies),
        mo_energy=energies,
    )

    def triples() -> list[float]:
        return [ccsd_t.kernel(solver, integrals, t1, t2.copy(), verbose=0)]

    yield Job("(T)", 0.5, 64, [energy], "ccsd_t.kernel", triples, needs_no_scratch=True)


def _blocks(occupied: int) -> list[tuple[slice, slice]]:
    """The last two axes of ovvv, ovoo and ovov."""
    o, v = slice(None, occupied), slice(occupied, None)
    return [(v, v), (o, o), (o, v)]
