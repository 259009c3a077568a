"""Bad input gets status 2 and a message that names the cause, and changes no file."""

import os
import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest

from layouts import save_hollow, store
from references import MIB, folder_contents, sample

# By name: what follows `einstream einsum`, and what the message has to mention.
REQUESTS = {
    "stray character": ("ik,k>j->ij a.npy b.npy -o c.npy", ["'>'"]),
    "two arrows": ("ik,kj->ij->i a.npy b.npy -o c.npy", ["->"]),
    "short ellipsis": ("i..,kj a.npy b.npy -o c.npy", ["..."]),
    "unknown output index": ("ik,kj->iz a.npy b.npy -o c.npy", ["'z'"]),
    "repeated output index": ("ik,kj->ii a.npy b.npy -o c.npy", ["'i'"]),
    "too few operands": ("ik,kj->ij a.npy -o c.npy", ["2", "1", "operand"]),
    "too many operands": ("ik->i a.npy b.npy -o c.npy", ["2", "1", "operand"]),
    "wrong rank": ("ikl,kj->ij a.npy b.npy -o c.npy", ["a.npy", "ikl"]),
    "sizes disagree": ("ik,kj->ij d.h5:/A a.npy -o c.npy", ["'k'", "31", "29", "d.h5:/A", "a.npy"]),
    "oblong diagonal": ("ii->i a.npy -o c.npy", ["'i'", "29", "31"]),
    "missing file": ("ij->i absent.npy -o c.npy", ["absent.npy"]),
    "missing hdf5 file": ("ij->i absent.h5:/A -o c.npy", ["absent.h5"]),
    "missing array": ("ij->i d.h5:/absent -o c.npy", ["absent", "/A"]),
    "unnamed array": ("ij->i d.h5 -o c.npy", ["/A", "/group/B"]),
    "group": ("ij->i d.h5:/group -o c.npy", ["/group"]),
    "dangling link": ("ij->i d.h5:/dangling -o c.npy", ["dangling"]),
    "circular link": ("ij->i d.h5:/circle -o c.npy", ["circle"]),
    "hdf5 strings": ("i->i d.h5:/words -o c.npy", ["words"]),
    "name in an npy file": ("ij->i a.npy:x -o c.npy", ["a.npy"]),
    "text file": ("ij->i text.h5 -o c.npy", ["text.h5"]),
    "empty file": ("ij->i empty.npy -o c.npy", ["empty.npy"]),
    "folder": ("ij->i folder.npy -o c.npy", ["folder.npy"]),
    "npy strings": ("i->i words.npy -o c.npy", ["words.npy"]),
    "npy objects": ("i->i objects.npy -o c.npy", ["objects.npy"]),
    "npy records": ("i->i records.npy -o c.npy", ["records.npy"]),
    "npy output exists": ("ij->i a.npy -o b.npy", ["b.npy", "--overwrite"]),
    "hdf5 output exists": ("ij->i a.npy -o d.h5:/A", ["d.h5:/A", "--overwrite"]),
    "output is a group": ("ij->i a.npy -o d.h5:/group --overwrite", ["/group"]),
    "output under an array": ("ij->i a.npy -o d.h5:/A/x", ["/A"]),
    "output joins a text file": ("ij->i a.npy -o text.h5:/x", ["text.h5"]),
    "output is a folder": ("ij->i a.npy -o folder.npy --overwrite", ["folder.npy"]),
    "output in a missing folder": ("ij->i a.npy -o absent/c.npy", ["absent"]),
    "unknown output format": ("ij->i a.npy -o c.xyz", ["c.xyz", ".npy", ".h5"]),
    "beta with nothing to add to": ("ij->i a.npy -o c.npy --beta 1", ["c.npy"]),
    "beta with another shape": ("ij->ij a.npy -o b.npy --beta 1", ["b.npy"]),
    "small budget": ("ik,kj->ij a.npy b.npy -o d.h5:/C --memory 100", ["needs --memory"]),
    "malformed budget": ("ij->i a.npy -o c.npy --memory plenty", ["plenty"]),
    "unknown type": ("ij->i a.npy -o c.npy --dtype f65", ["f65"]),
    "unknown back end": ("ij->i a.npy -o c.npy --backend abacus", ["abacus", "scalar"]),
    "unknown compression": ("ij->i a.npy -o c.h5 --compress rar", ["rar", "gzip"]),
    "chunks of the wrong rank": ("ij->ij a.npy -o c.h5 --chunks 7", ["chunks"]),
    "empty chunks": ("ij->ij a.npy -o c.h5 --chunks 7,0", ["chunks"]),
    "chunks in npy": ("ij->ij a.npy -o c.npy --chunks 7,7", ["chunks"]),
    "fortran order in hdf5": ("ij->ij a.npy -o c.h5 --order F", ["npy"]),
    "unknown flag": ("ij->i a.npy -o c.npy --hurry", ["--hurry"]),
}


@pytest.fixture
def files(rng):
    np.save("a.npy", sample(rng, (29, 31)))
    np.save("b.npy", sample(rng, (31, 37)))
    np.save("words.npy", np.array(["one", "two"]))
    np.save("objects.npy", np.array([0.5, None]))
    np.save("records.npy", np.zeros(2, [("x", "f8"), ("y", "i4")]))
    Path("text.h5").write_text("These are notes, not an array.\n" * 100)
    Path("empty.npy").touch()
    os.mkdir("folder.npy")
    with h5py.File("d.h5", "w") as file:
        file["A"] = sample(rng, (29, 31))
        file["group/B"] = sample(rng, (31, 37))
        file["words"] = ["one", "two"]
        file["dangling"] = h5py.SoftLink("/nowhere")
        file["circle"] = h5py.SoftLink("/circle")


@pytest.mark.parametrize("name", REQUESTS)
@pytest.mark.usefixtures("files")
def test_wrong_request(cli, name):
    arguments, causes = REQUESTS[name]
    message = cli.refusal("einsum", *shlex.split(arguments))
    assert [cause for cause in causes if cause not in message] == [], message


@pytest.mark.parametrize("command", ["plan", "info"])
@pytest.mark.parametrize("path", ["absent.npy", "text.h5", "empty.npy"])
@pytest.mark.usefixtures("files")
def test_the_other_commands_refuse_too(cli, command, path):
    assert path in cli.refusal(command, *(["ij->i"] if command == "plan" else []), path)


@pytest.mark.parametrize("kept", [0.0005, 0.003, 0.5, 0.999])
@pytest.mark.parametrize(
    "layout", ["npy", "earliest contiguous", "earliest chunked", "latest chunked gzip"]
)
def test_truncated_file(cli, rng, layout, kept):
    location = store("cut", sample(rng, (100, 100)), layout, rng)
    path = location.split(":")[0]
    os.truncate(path, int(kept * os.path.getsize(path)))
    assert path in cli.refusal("einsum", "ij->i", location, "-o", "c.npy")


@pytest.mark.parametrize("options", [{"compression": "gzip"}, {"fletcher32": True}], ids=str)
def test_a_damaged_chunk_fails_the_run(cli, rng, options):
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("A", data=sample(rng, (64, 64)), chunks=(16, 16), **options)
        chunk = dataset.id.get_chunk_info(9)
    with open("a.h5", "r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(b"damage")
    np.save("c.npy", [0.5])
    before = folder_contents(".")
    done = cli.attempt("einsum", "ij->ji", "a.h5:/A", "-o", "c.npy", "--overwrite")
    assert done.returncode in (1, 2)
    assert "a.h5" in done.stderr
    assert folder_contents(".") == before


def files_limited_to(size):
    """Options for a process whose writes beyond `size` bytes fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    # Python ignores the signal that comes with such a write, and so will the child.
    return {
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
        "restore_signals": False,
    }


@pytest.mark.parametrize("output", ["c.npy", "c.h5:/C"])
def test_a_disk_too_small_is_refused_at_once(cli, output):
    v = save_hollow("v.npy", (100_000,))
    job = ["einsum", "i,j,k->ijk", v, v, v, "-o", output]
    message = cli.refusal(*job, **files_limited_to(MIB))
    assert any(word in message for word in ["disk", "space", "free"]), message


@pytest.mark.parametrize("output", ["b.npy", "d.h5:/A", "d.h5:/new", "new.h5:/new"])
@pytest.mark.usefixtures("files")
def test_a_write_that_fails_loses_nothing(cli, rng, output):
    np.save("v.npy", sample(rng, 1000))
    before = folder_contents(".")
    job = ["einsum", "i,j->ij", "v.npy", "v.npy", "-o", output, "--overwrite"]
    done = cli.attempt(*job, **files_limited_to(MIB))
    assert done.returncode in (1, 2)
    assert output.split(":")[0] in done.stderr
    assert folder_contents(".") == before
