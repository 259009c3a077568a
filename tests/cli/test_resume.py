"""Stopping a run, and what `--resume` reuses, computes again and refuses."""

import os
import re
import signal
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from command import TIMEOUT_SECONDS, heed_interrupts
from references import sample
from scenes import FORMATS, RECORD_BYTES, SCENES, SIDE, Scene, read_arrays, write_arrays

each_format = pytest.mark.parametrize("kind", FORMATS)


@pytest.fixture
def killed(cli, rng):
    scene = Scene(cli, rng)
    scene.kill_midway()
    return scene


def refusal(scene, job=None, settings=None):
    return scene.cli.refusal(*(job or scene.job), *(settings or scene.settings), "--resume")


def stop(process, number):
    """Sends a signal to a paused run, and returns what it then says."""
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)
    return process.communicate(timeout=TIMEOUT_SECONDS)[1]


@each_format
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_stops_a_run_and_says_how_to_resume(cli, rng, kind, name):
    scene = Scene(cli, rng, kind, "adding")
    with scene.paused(preexec_fn=heed_interrupts) as process:
        finished = scene.finished_tiles()
        # A run looks for signals only now and then, and this one is nearly too short for that.
        time.sleep(0.2)
        message = stop(process, getattr(signal, name))
    assert process.returncode == 4, message
    assert "--resume" in message
    assert not scene.is_done()
    assert scene.resume() >= finished


@pytest.mark.parametrize(("kind", "mode"), SCENES)
def test_resume_is_safe_to_leave_in_a_script(cli, rng, kind, mode):
    scene = Scene(cli, rng, kind, mode)
    assert scene.resume() == 0
    report = scene.finish("--resume")
    assert (report["flops"] > 0) == (mode == "replacing")


def test_reused_tiles_are_not_computed(cli, rng):
    scene = Scene(cli, rng)
    finished = scene.kill_midway()
    report = scene.finish("--resume")
    assert report["tiles_reused"] == finished
    assert 0 < report["flops"] < 2 * SIDE**3


@pytest.mark.parametrize("keeps_time", [False, True], ids=["newer", "same modification time"])
def test_a_changed_input_is_refused(killed, keeps_time):
    path = killed.inputs[1]
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(-8, os.SEEK_END)
        file.write(np.float64(7).tobytes())
    if keeps_time:
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert "B.npy has changed" in refusal(killed)


def test_a_changed_chunk_of_a_zarr_input_is_refused(cli, rng):
    scene = Scene(cli, rng, "zarr", "joining")
    scene.kill_midway()
    (scene.path / "A/c/0/0").write_bytes((scene.path / "A/c/1/1").read_bytes())
    assert "has changed" in refusal(scene)


@pytest.mark.parametrize(
    ("expr", "order", "flags"),
    [
        ("ik,jk->ij", 1, []),
        ("ik,kj->ij", -1, []),
        ("ik,kj->ij", 1, ["--alpha", 2]),
        ("ik,kj->ij", 1, ["--dtype", "f32"]),
        ("ik,kj->ij", 1, ["--order", "F"]),
    ],
    ids=["expression", "operands", "alpha", "dtype", "order"],
)
def test_another_job_is_refused(killed, expr, order, flags):
    other = ["einsum", expr, *killed.inputs[::order], "-o", killed.output, *flags]
    assert "leave out --resume" in refusal(killed, other)
    assert killed.resume() > 0


@pytest.mark.parametrize(
    "settings",
    [[], ["--memory", "64MiB"], ["--threads", 1], ["--memory", "2MiB", "--threads", 3]],
    ids=str,
)
def test_the_plan_of_the_journal_is_followed(killed, settings):
    finished = killed.finished_tiles()
    assert killed.resume(settings=settings) == finished


@pytest.mark.parametrize("budget", ["1", "600KiB"])
def test_a_budget_too_small_for_that_plan_is_refused(killed, budget):
    message = refusal(killed, settings=["--memory", budget])
    [enough] = re.findall(r"--memory (\d+[KM]iB)", message)
    assert killed.resume(settings=["--memory", enough]) > 0


@each_format
def test_a_damaged_tile_is_computed_again(cli, rng, kind):
    scene = Scene(cli, rng, kind)
    finished = scene.kill_midway()
    if kind == "zarr":
        [path] = scene.hidden("part").glob("**/c/0/0")
        start = path.stat().st_size // 2
    elif kind == "hdf5-gzip":
        # The spool begins with the place and the length of the first chunk.
        offset, length = struct.unpack_from("=QI", scene.hidden("spool").read_bytes())
        path, start = scene.hidden("part"), offset + length // 2
    else:
        path = scene.hidden("part")
        start = path.read_bytes().index(scene.after[scene.key][2][:64])
    damaged = bytearray(path.read_bytes())
    damaged[start] ^= 1
    path.write_bytes(damaged)
    assert scene.resume() == finished - 1


@each_format
@pytest.mark.parametrize("mode", ["new", "adding"])
def test_a_lost_part_is_built_again(cli, rng, kind, mode):
    scene = Scene(cli, rng, kind, mode)
    scene.kill_midway()
    scene.hidden("part").rename("elsewhere")
    assert scene.resume() == 0


@pytest.mark.parametrize("kind", ["npy", "hdf5", "hdf5-chunked", "hdf5-gzip", "safetensors"])
@pytest.mark.parametrize("mode", ["new", "adding"])
def test_an_emptied_part_is_built_again(cli, rng, kind, mode):
    scene = Scene(cli, rng, kind, mode)
    scene.kill_midway()
    for path in scene.folder.glob(".*"):
        if path != scene.hidden("journal"):
            os.truncate(path, 0)
    assert scene.resume() == 0


@pytest.mark.parametrize("cut_bytes", [1, RECORD_BYTES - 1, RECORD_BYTES])
def test_a_torn_record_is_computed_again(killed, cut_bytes):
    finished, journal = killed.finished_tiles(), killed.hidden("journal")
    os.truncate(journal, journal.stat().st_size - cut_bytes)
    assert killed.resume() == finished - 1


@pytest.mark.parametrize("offset", range(1, RECORD_BYTES + 1, 4))
def test_a_damaged_record_is_computed_again(killed, offset):
    finished, journal = killed.finished_tiles(), killed.hidden("journal")
    damaged = bytearray(journal.read_bytes())
    damaged[-RECORD_BYTES - offset] ^= 1
    journal.write_bytes(damaged)
    assert killed.resume() == finished - 1


@pytest.mark.parametrize("size_bytes", [0, 3, 8, 40])
def test_a_torn_header_starts_afresh(killed, size_bytes):
    os.truncate(killed.hidden("journal"), size_bytes)
    assert killed.resume() == 0


def test_a_long_sum_goes_on_from_its_partial_sum(cli, rng):
    rows, depth = 48, 300_000
    np.save("a.npy", sample(rng, (rows, depth), "float32"))
    job = ["ik,jk->ij", "a.npy", "a.npy", "--backend", "scalar", "--memory", "1MiB", "-o"]
    whole = cli.report(*job, "whole.npy")
    journal, sums = Path(".c.npy.einstream-journal"), Path(".c.npy.einstream-sums")

    with subprocess.Popen(cli.line("einsum", *job, "c.npy"), stderr=subprocess.PIPE) as process:
        try:
            # Pauses make the sum long on any machine.
            while not sums.exists():
                assert process.poll() is None, "the run saved no partial sum"
                process.send_signal(signal.SIGCONT)
                time.sleep(0.002)
                process.send_signal(signal.SIGSTOP)
                time.sleep(0.1 if journal.exists() else 0)
            stop(process, signal.SIGTERM)
        finally:
            process.kill()
    assert process.returncode == 4

    report = cli.report(*job, "c.npy", "--resume")
    assert report["tiles_reused"] == 1
    assert report["flops"] < whole["flops"]
    assert Path("c.npy").read_bytes() == Path("whole.npy").read_bytes()
    assert not list(Path().glob(".c.npy.einstream-[jps]*"))


@each_format
def test_a_plan_with_a_spill(cli, rng, kind):
    def chain(inputs, arrays):
        command = ["einsum", "ik,kj,jl->il", *inputs, inputs[0], "-o"]
        return command, arrays["A"] @ arrays["B"] @ arrays["A"]

    scene = Scene(cli, rng, kind, job=chain, memory="960KiB")
    assert cli.plan(*scene.job[1:], *scene.settings)["scratch_bytes"] > 0
    finished = scene.kill_midway(1)
    assert scene.resume() == finished


@each_format
def test_convert(cli, rng, kind):
    tall = sample(rng, (16 * SIDE, SIDE))
    np.save("tall.npy", np.asfortranarray(tall))
    scene = Scene(cli, rng, kind, job=lambda *_: (["convert", "tall.npy"], tall))
    scene.kill_midway()
    part = scene.hidden("part")
    # `convert` has no report. A part that is taken up becomes the output; any other is removed.
    handle = os.open(part, os.O_RDONLY)
    scene.finish("--resume")
    assert os.fstat(handle).st_nlink > 0
    os.close(handle)


@each_format
@pytest.mark.parametrize("flags", [[], ["--resume"]], ids=str)
def test_a_second_run_on_one_output_is_refused(cli, rng, kind, flags):
    scene = Scene(cli, rng, kind, "adding")
    with scene.paused() as process:
        assert "another run" in cli.refusal(*scene.job, *scene.settings, *flags)
        message = stop(process, signal.SIGCONT)
    assert process.returncode == 0, message
    assert scene.is_done()


@pytest.mark.parametrize("kind", ["hdf5", "hdf5-gzip", "safetensors"])
def test_an_array_that_joined_the_file_meanwhile_is_kept(cli, rng, kind):
    scene = Scene(cli, rng, kind, "adding")
    scene.kill_midway()
    arrays = read_arrays(scene.path) | {"later": (later := sample(rng, (90, 99)))}
    write_arrays(scene.path, arrays, kind)
    assert "has changed" in refusal(scene)
    cli.run(*scene.job, *scene.settings)
    np.testing.assert_array_equal(read_arrays(scene.path)["later"], later)
    assert scene.arrays()[scene.key] == scene.after[scene.key]
