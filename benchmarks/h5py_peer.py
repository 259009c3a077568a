"""The usual way from HDF5 to HDF5: read everything, contract, write. Prints the seconds it took.

Usage: h5py_peer.py EXPR INPUT OUTPUT NAME...

Starting Python and importing are not timed, and the result is not synced to disk.
"""

import sys
import time

import h5py
import opt_einsum


def main() -> None:
    expr, source, destination, *names = sys.argv[1:]
    start = time.perf_counter()
    with h5py.File(source) as file:
        operands = [file[name][()] for name in names]
    if expr == "ik,kj->ij":
        result = operands[0] @ operands[1]
    else:
        result = opt_einsum.contract(expr, *operands)
    with h5py.File(destination, "w") as file:
        file["result"] = result
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main()
