"""What the figures were measured on, and the kernels that the peers use there."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import threadpoolctl


def threads() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def has_feature(flag: str) -> bool:
    return flag in _cpu_info("flags").split()


def choose_tblis_kernel() -> None:
    """Left alone on a CPU that it does not know, TBLIS takes a generic kernel, 5 times slower."""
    if has_feature("avx512f"):
        os.environ.setdefault("BLIS_ARCH_TYPE", "skx")
    elif has_feature("avx2"):
        os.environ.setdefault("BLIS_ARCH_TYPE", "haswell")


def openblas_kernel() -> str:
    for library in threadpoolctl.threadpool_info():
        if library["internal_api"] == "openblas":
            return f"{library['architecture']}, {library['num_threads']} threads"
    return "not in use"


def describe() -> dict[str, str]:
    return {
        "cpu": _cpu_info("model name") or platform.processor() or platform.machine(),
        "threads": str(threads()),
        "numpy": np.__version__,
        "OpenBLAS kernel": openblas_kernel(),
        "TBLIS kernel": _tblis_kernel(),
    }


def _cpu_info(field: str) -> str:
    path = Path("/proc/cpuinfo")
    match = re.search(
        rf"^{field}\s*: (.*)$", path.read_text() if path.exists() else "", re.MULTILINE
    )
    return match[1] if match else ""


def _tblis_kernel() -> str:
    # TBLIS tells its choice only on standard error, at its first product.
    product = "import numpy, pytblis; a = numpy.ones((9, 9)); pytblis.einsum('ik,kj->ij', a, a)"
    child = subprocess.run(
        [sys.executable, "-c", product],
        env={**os.environ, "BLIS_ARCH_DEBUG": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    match = re.search(r"sub-configuration '(\w+)'", child.stderr)
    return match[1] if match else "unknown"
