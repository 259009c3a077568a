"""Exported plans, run by the systems that they are for. scripts/check-exports installs those."""

import ctypes
import importlib.util
import os
import subprocess
from pathlib import Path

import jax
import jax.extend
import nvidia.cuda_nvrtc
import pytest

import exported

EVERY = [*exported.REAL, *exported.COMPLEX]

os.environ["TRITON_INTERPRET"] = "1"


def imported(source):
    """From a file, where Triton looks for its kernels' text."""
    Path("plan.py").write_text(source)
    spec = importlib.util.spec_from_file_location("plan", Path("plan.py").absolute())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("target", "case"),
    [(target, case) for target in ["jax", "torch"] for case in EVERY]
    + [("triton", case) for case in exported.REAL],
)
def test_python(rng, target, case):
    exported.check(case, rng, lambda plan, own, _: imported(plan.emit(target)).contract(*own))


@pytest.mark.parametrize("case", EVERY)
def test_stablehlo_through_xla(rng, case):
    jax.config.update("jax_enable_x64", True)

    def run(plan, operands, _):
        client = jax.extend.backend.get_backend("cpu")
        program = client.compile_and_load(plan.emit("stablehlo"), client.devices()[:1])
        return program.execute([jax.device_put(own) for own in operands])[0]

    exported.check(case, rng, run)


@pytest.mark.parametrize("case", exported.REAL)
def test_cuda_compiles(rng, case):
    nvrtc = ctypes.CDLL(f"{nvidia.cuda_nvrtc.__path__[0]}/lib/libnvrtc.so.12")
    program, source = ctypes.c_void_p(), exported.REAL[case](rng)[0].emit("cuda").encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, None, 0, None, None) == 0
    status, log = nvrtc.nvrtcCompileProgram(program, 0, None), ctypes.create_string_buffer(1 << 20)
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.value.decode()


@pytest.mark.parametrize("case", ["fused", "shared"])
def test_hip_compiles(rng, case):
    Path("plan.hip").write_text(exported.REAL[case](rng)[0].emit("hip"))
    line = ["hipcc", "--offload-arch=gfx906", "-c", "plan.hip"]
    subprocess.run(line, env={**os.environ, "HIP_PLATFORM": "amd"}, check=True)
    assert Path("plan.o").stat().st_size > 0
