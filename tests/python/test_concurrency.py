"""Threads, `fork` and Ctrl-C."""

import os
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einstream as es
from references import assert_close, sample

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")

# Defines `endless()`, a product that takes hours, and `wait_until_it_runs()`.
ENDLESS = """
import os, signal, threading, time
import numpy as np
import einstream as es

def endless():
    line = np.random.default_rng(0).random(2048 + 2**24, "float32")
    a = np.lib.stride_tricks.sliding_window_view(line, 2**24)
    es.einsum("ik,jk->ij", a, a[::-1], out="c.npy", backend="scalar", threads=1)

def wait_until_it_runs():
    while not os.path.exists(".c.npy.einstream-part"):
        time.sleep(0.01)
    time.sleep(0.2)

def is_right(threads=2):
    a = np.random.default_rng(1).random((300, 300))
    got = es.einsum("ik,kj->ij", a, a, threads=threads)
    return np.allclose(got, np.einsum("ik,kj->ij", a, a))
"""


@pytest.fixture
def with_endless_job(python):
    return lambda script: python(ENDLESS + textwrap.dedent(script))


def test_calls_from_many_threads(rng):
    shared = sample(rng, (200, 150))
    np.save("shared.npy", shared)
    tensor = es.open("shared.npy")

    def work(number):
        own = sample(np.random.default_rng(number), (150, 1 + 37 * (number % 5)))
        out = f"{number}.h5:/C" if number % 4 == 0 else None
        operand = [shared, tensor, "shared.npy"][number % 3]
        return np.asarray(es.einsum("ik,kj->ij", operand, own, out=out, threads=2)), shared @ own

    with ThreadPoolExecutor(8) as pool:
        for got, expected in pool.map(work, range(96)):
            assert_close(got, expected)


def test_a_callback_may_call_einsum(rng):
    a, b = sample(rng, (300, 200)), sample(rng, (200, 400))
    product = es.from_function(
        lambda box: es.einsum("ik,kj->ij", a[box[0]], b[:, box[1]]), (300, 400), "f8", (100, 100)
    )
    assert_close(product.sum(axis=0), (a @ b).sum(0))


def test_python_and_other_calls_run_beside_a_call(with_endless_job):
    script = """
    job = threading.Thread(target=endless, daemon=True)
    job.start()
    wait_until_it_runs()
    print(is_right(), job.is_alive(), flush=True)
    os._exit(0)
    """
    assert with_endless_job(script) == "True True"


@posix
@pytest.mark.parametrize("is_busy", [False, True], ids=["after a call", "during a call"])
def test_fork(with_endless_job, is_busy):
    script = f"""
    assert is_right()
    if {is_busy}:
        threading.Thread(target=endless, daemon=True).start()
        wait_until_it_runs()
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        os._exit(0 if is_right() else 1)
    print(os.waitpid(child, 0)[1], is_right(), flush=True)
    os._exit(0)
    """
    assert with_endless_job(script) == "0 True"


@posix
def test_ctrl_c_stops_a_run_and_leaves_no_output(with_endless_job):
    script = """
    def interrupt():
        wait_until_it_runs()
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        endless()
    except KeyboardInterrupt:
        print([name for name in os.listdir() if not name.startswith(".")], is_right())
    """
    assert with_endless_job(script) == "[] True"
