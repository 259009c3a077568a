"""A kill or a full disk loses nothing and shows no partial result, and the run can be resumed."""

import itertools
import math
import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from command import TIMEOUT_SECONDS
from references import ROOT
from scenes import FORMATS, SCENES, Scene

KILLS_PER_FORMAT = 100

each_scene = pytest.mark.parametrize(("kind", "mode"), SCENES)


def kill(scene, number, share, *flags):
    """Kills the job `share` of the way through its time, its tiles or its commit."""
    with scene.started(*flags) as process:
        # The clock alone would seldom meet the commit, and may miss the tiles on a busy machine.
        if number % 4 == 0:
            scene.wait_for_tiles(process, 1 + int(share * scene.tiles))
        elif number % 4 == 1:
            scene.wait_for_tiles(process, scene.tiles)
            time.sleep(share * scene.commit_seconds)
        else:
            time.sleep(share * scene.seconds)
        process.kill()
        assert process.wait() in (0, -signal.SIGKILL), process.stderr.read()


@each_scene
def test_kills_at_random_moments(cli, rng, kind, mode):
    scene = Scene(cli, rng, kind, mode)
    kills = math.ceil(KILLS_PER_FORMAT / sum(kind == other for other, _ in SCENES))
    reusing = 0
    for number in range(kills):
        scene.reset()
        kill(scene, number, (number + rng.random()) / kills)
        is_done = scene.is_done()
        if rng.random() < 0.25:
            kill(scene, 2, rng.random() / 2, "--resume")
            was_done, is_done = is_done, scene.is_done()
            assert is_done or not was_done
        finished = 0 if is_done else scene.finished_tiles()
        reused = scene.resume()
        assert reused or not finished, f"kill {number}: {finished} finished tiles were not reused"
        reusing += reused > 0 and not is_done
    # On a busy machine too few of those fall between the first tile and the commit.
    for _ in range(kills // 5 - reusing):
        scene.reset()
        scene.kill_midway()
        assert scene.resume() > 0


@pytest.fixture(scope="module")
def killed_at(tmp_path_factory):
    """Runs a job, and kills it before its `step`-th change to a hidden file, if it makes so many."""
    library = tmp_path_factory.mktemp("shim") / "kill_at.so"
    source = ROOT / "tests" / "kill_at.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)

    def run(scene, step, *flags):
        environment = os.environ | {"LD_PRELOAD": str(library), "KILL_AT": str(step)}
        with scene.started(*flags, env=environment) as process:
            status = process.wait(TIMEOUT_SECONDS)
            assert status in (0, -signal.SIGKILL), process.stderr.read()
        return status != 0

    return run


@pytest.mark.skipif(sys.platform != "linux", reason="it takes LD_PRELOAD and /proc")
@pytest.mark.parametrize("kind", ["zarr", "hdf5-gzip"])
def test_two_kills_at_every_step_of_claiming_and_publishing(cli, rng, killed_at, kind):
    """A random moment seldom falls between two of these steps, which take microseconds."""
    scene = Scene(cli, rng, kind, "joining")
    first_steps = {}
    for step in itertools.count(1):
        scene.reset()
        if not killed_at(scene, step):
            break
        first_steps.setdefault((frozenset(scene.names()), scene.is_done()), step)
    assert {is_done for _, is_done in first_steps} == {False, True}

    for first in first_steps.values():
        for second in itertools.count(1):
            scene.reset()
            killed_at(scene, first)
            was_killed = killed_at(scene, second, "--resume")
            scene.resume()
            if not was_killed:
                break


@pytest.mark.parametrize("kind", FORMATS)
def test_a_run_without_resume_clears_away_a_killed_one(cli, rng, kind):
    scene = Scene(cli, rng, kind, "adding")
    scene.kill_midway()
    assert scene.finish()["tiles_reused"] == 0


def limit_files(size_bytes):
    """For a child: a write beyond `size_bytes` of any file fails, as on a full disk."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, size_bytes))


@each_scene
def test_a_disk_that_is_too_small(cli, rng, kind, mode):
    scene = Scene(cli, rng, kind, mode)
    for size_bytes in [0, scene.largest_file_bytes // 2, scene.largest_file_bytes - 100]:
        scene.reset()
        done = cli.attempt(*scene.job, *scene.settings, preexec_fn=limit_files(size_bytes))
        assert done.returncode in (1, 2), done.stderr
        assert "too large" in done.stderr
        assert not scene.is_done()
        assert (scene.resume() > 0) == ("--resume" in done.stderr), done.stderr


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="cannot limit a running process")
@each_scene
def test_a_disk_that_fills_up_midway(cli, rng, kind, mode):
    scene = Scene(cli, rng, kind, mode)
    with scene.paused() as process:
        finished = scene.finished_tiles()
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
        process.send_signal(signal.SIGCONT)
        message = process.communicate(timeout=TIMEOUT_SECONDS)[1]
    assert process.returncode == 1, message
    assert "too large" in message
    assert "--resume" in message
    assert not scene.is_done()
    assert scene.resume() >= finished
