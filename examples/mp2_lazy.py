"""The MP2 energy of benzene from packed integrals, as one lazy expression computed in 128 MiB.

Needs PySCF and h5py. Exits with 1 unless the energy is PySCF's own.
"""

import sys
import tempfile
from pathlib import Path

import einstream as es
from integrals import agrees_with_pyscf, parse_example_arguments, write_input


def mp2_energy(source: Path, memory: str) -> float:
    eri = es.open(f"{source}:/eri", symmetry="s4")
    c_occ, c_vir, e_occ, e_vir = (
        es.open(f"{source}:/{name}") for name in ("c_occ", "c_vir", "e_occ", "e_vir")
    )
    t = es.einsum("pqrs,pi,qa,rj,sb->iajb", eri, c_occ, c_vir, c_occ, c_vir, lazy=True)
    denominators = e_occ[:, None, None, None] - e_vir[:, None, None] + e_occ[:, None] - e_vir
    energy = (t * (2 * t - t.transpose(0, 3, 2, 1)) / denominators).sum()
    # No array has been read until here.
    return float(energy.compute(memory=memory))


def main() -> int:
    arguments = parse_example_arguments(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "integrals.h5")
        solution = write_input(arguments.molecule, source, packed=True)
        energy = mp2_energy(source, arguments.memory)
    return 0 if agrees_with_pyscf(energy, solution) else 1


if __name__ == "__main__":
    sys.exit(main())
