"""Writes a molecule's cc-pVDZ integrals and Hartree-Fock orbitals to HDF5, with PySCF.

The MP2 examples get their input here. The file holds the integrals `eri`, the coefficients `c_occ`
and `c_vir` of the occupied and virtual orbitals, and their energies `e_occ` and `e_vir`.
"""

import argparse
import math
from pathlib import Path

import h5py
from pyscf import gto, lib, mp, scf

TOLERANCE_HARTREE = 1e-9

# Positions in ångström.
MOLECULES = {
    "benzene": [
        (element, (radius * math.cos(k * math.pi / 3), radius * math.sin(k * math.pi / 3), 0.0))
        for element, radius in [("C", 1.397), ("H", 2.481)]
        for k in range(6)
    ],
    "water": [
        ("O", (0.0, 0.0, 0.1173)),
        ("H", (0.0, 0.7572, -0.4692)),
        ("H", (0.0, -0.7572, -0.4692)),
    ],
}


def write_input(molecule: str, path: Path, *, packed: bool = False) -> scf.hf.RHF:
    """Writes the file, and returns the Hartree-Fock solution.

    `eri` has four axes or, if `packed`, PySCF's `aosym="s4"` layout: two axes, each a triangle.
    """
    mol = gto.M(atom=MOLECULES[molecule], basis="cc-pvdz", verbose=0)
    solution = scf.RHF(mol).run(conv_tol=1e-11)
    if not solution.converged:
        raise RuntimeError(f"Hartree-Fock did not converge for {molecule}")
    occupied = solution.mo_occ > 0
    with h5py.File(path, "w") as file:
        _write_integrals(mol, file, packed)
        for name, chosen in [("occ", occupied), ("vir", ~occupied)]:
            file[f"c_{name}"] = solution.mo_coeff[:, chosen]
            file[f"e_{name}"] = solution.mo_energy[chosen]
    return solution


def _write_integrals(mol: gto.Mole, file: h5py.File, packed: bool) -> None:
    """Works through the first index a shell at a time, so that the whole is never in memory."""
    n, shells, starts = mol.nao, mol.nbas, mol.ao_loc
    eri = file.create_dataset("eri", (n * (n + 1) // 2,) * 2 if packed else (n,) * 4, "f8")
    for shell in range(shells):
        ranges = (shell, shell + 1, 0, shell + 1 if packed else shells, 0, shells, 0, shells)
        slab = mol.intor("int2e", aosym="s2kl", shls_slice=ranges)
        for p, rows in enumerate(slab, start=int(starts[shell])):
            if packed:
                first = p * (p + 1) // 2
                eri[first : first + p + 1] = rows[: p + 1]
            else:
                eri[p] = lib.unpack_tril(rows)


def agrees_with_pyscf(energy: float, solution: scf.hf.RHF) -> bool:
    """Prints an MP2 correlation energy beside PySCF's own."""
    expected = float(mp.MP2(solution).kernel(with_t2=False)[0])
    print(f"einstream   {energy:.12f} hartree")
    print(f"PySCF       {expected:.12f} hartree")
    print(f"difference  {abs(energy - expected):.1e} (allowed: {TOLERANCE_HARTREE:.0e})")
    return abs(energy - expected) <= TOLERANCE_HARTREE


def parse_example_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--molecule", choices=MOLECULES, default="benzene")
    parser.add_argument("--memory", default="128MiB", help="einstream's budget (128MiB)")
    return parser.parse_args()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("molecule", choices=MOLECULES)
    parser.add_argument("path", type=Path)
    parser.add_argument("--packed", action="store_true", help="use the 4-fold symmetry")
    arguments = parser.parse_args()
    write_input(arguments.molecule, arguments.path, packed=arguments.packed)


if __name__ == "__main__":
    main()
