"""The MP2 energy of benzene, with the einstream command transforming packed integrals in 128 MiB.

Needs PySCF and h5py. Exits with 1 unless the energy is PySCF's own.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
from integrals import agrees_with_pyscf, parse_example_arguments, write_input


def find_command() -> str:
    built = Path(__file__).resolve().parent.parent / "target" / "release" / "einstream"
    wanted = os.environ.get("EINSTREAM")
    command = shutil.which(wanted) if wanted else shutil.which("einstream") or shutil.which(built)
    if command is None:
        sys.exit(f"{wanted or 'einstream'} not found: run `cargo build --release` or set EINSTREAM")
    return str(command)


def mp2_energy(command: str, source: Path, memory: str) -> float:
    result = source.with_name("mo.h5")
    operands = [f"{source}:/{name}" for name in ("eri", "c_occ", "c_vir", "c_occ", "c_vir")]
    options = ["--unpack", "0=s4", "-o", f"{result}:/ovov", "--memory", memory]
    subprocess.run([command, "einsum", "pqrs,pi,qa,rj,sb->iajb", *operands, *options], check=True)

    # The transformed integrals are small enough for numpy: 31 MB for benzene.
    with h5py.File(source) as inputs, h5py.File(result) as outputs:
        gaps = np.subtract.outer(inputs["e_occ"][()], inputs["e_vir"][()])
        t = outputs["ovov"][()]
    return float((t * (2 * t - t.transpose(0, 3, 2, 1)) / np.add.outer(gaps, gaps)).sum())


def main() -> int:
    arguments = parse_example_arguments(__doc__)
    command = find_command()
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "integrals.h5")
        solution = write_input(arguments.molecule, source, packed=True)
        energy = mp2_energy(command, source, arguments.memory)
    return 0 if agrees_with_pyscf(energy, solution) else 1


if __name__ == "__main__":
    sys.exit(main())
