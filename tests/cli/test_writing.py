"""Outputs, as numpy and h5py see them."""

import os
import stat

import h5py
import numpy as np
import pytest

from layouts import load, save_all
from references import DTYPES, assert_close, sample

OUTPUTS = {
    "npy": ("out.npy", []),
    "npy fortran": ("out.npy", ["--order", "F"]),
    "contiguous": ("out.h5:/out", []),
    "chunked": ("out.h5:/out", ["--chunks", "7,5"]),
    "compressed": ("out.h5:/out", ["--chunks", "7,5", "--compress", "gzip"]),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", OUTPUTS)
def test_every_type(cli, rng, kind, dtype):
    output, flags = OUTPUTS[kind]
    values = sample(rng, (23, 19), dtype)
    cli.einsum("ij->ji", *save_all([values]), "-o", output, "--dtype", dtype, *flags)
    np.testing.assert_array_equal(load(output), values.T, strict=True)
    assert sorted(os.listdir()) == ["in0.npy", output.split(":")[0]]


@pytest.mark.parametrize(("name", "dtype"), [("f32", "f4"), ("float32", "f4"), ("f16", "f2")])
def test_a_narrower_result(cli, rng, name, dtype):
    a, b = sample(rng, (9, 31)), sample(rng, (31, 7))
    cli.einsum("ik,kj->ij", *save_all([a, b]), "-o", "c.npy", "--dtype", name)
    assert load("c.npy").dtype == dtype
    assert_close(load("c.npy"), a @ b, 8 * float(np.finfo(dtype).eps))


def test_a_wider_result_has_wider_arithmetic(cli, rng):
    a, b = sample(rng, (9, 31), "f4"), sample(rng, (31, 7), "f4")
    cli.einsum("ik,kj->ij", *save_all([a, b]), "-o", "c.npy", "--dtype", "f64")
    assert_close(load("c.npy"), a.astype("f8") @ b.astype("f8"))


@pytest.mark.parametrize("order", ["C", "F"])
def test_order(cli, rng, order, least):
    values = sample(rng, (61, 53, 47))
    cli.einsum("ijk->jik", *save_all([values]), "-o", "out.npy", "--order", order, least=least)
    assert load("out.npy").flags[f"{order}_CONTIGUOUS"]
    np.testing.assert_array_equal(load("out.npy"), values.transpose(1, 0, 2))


@pytest.mark.parametrize(
    ("flags", "chunks", "compression"),
    [
        (["--chunks", "7,9"], (7, 9), None),
        (["--chunks", "2,3"], (2, 3), None),
        (["--chunks", "2,3", "--compress", "gzip"], (2, 3), "gzip"),
        (["--chunks", "150,200", "--compress"], (150, 200), "gzip"),
    ],
    ids=str,
)
def test_chunks_and_compression(cli, rng, flags, chunks, compression, least):
    values = sample(rng, (200, 150))
    cli.einsum("ij->ji", *save_all([values]), "-o", "out.h5:/t", *flags, least=least)
    with h5py.File("out.h5", "r") as file:
        assert (file["t"].chunks, file["t"].compression) == (chunks, compression)
        np.testing.assert_array_equal(file["t"], values.T)
    assert_close(cli.printed("ij->", "out.h5:/t"), values.sum(), 1e-10)


def test_compression_chooses_its_own_chunks(cli):
    values = np.full((700, 600), 0.25)
    cli.einsum("ij->ij", *save_all([values]), "-o", "out.h5:/x", "--compress")
    np.testing.assert_array_equal(load("out.h5:/x"), values)
    assert os.path.getsize("out.h5") < values.nbytes / 10


@pytest.mark.parametrize(("output", "name"), [("c.h5", "/result"), ("c.h5:/a/b/c", "/a/b/c")])
def test_the_name_of_an_hdf5_result(cli, rng, output, name):
    values = sample(rng, (3, 4))
    cli.einsum("ij->", *save_all([values]), "-o", output)
    assert_close(load(f"c.h5:{name}"), values.sum())


def test_h5py_can_change_a_result(cli, rng):
    values = sample(rng, (30, 20))
    cli.einsum("ij->ij", *save_all([values]), "-o", "c.h5:/c", "--chunks", "7,7", "--compress")
    with h5py.File("c.h5", "r+") as file:
        file["c"][5:9] = values[5:9] = sample(rng, (4, 20))
        file["c"].attrs["unit"] = "hartree"
        file["more"] = [0.5]
    np.testing.assert_array_equal(load("c.h5:/c"), values)


@pytest.mark.parametrize("kind", OUTPUTS)
def test_overwrite(cli, rng, kind):
    output, flags = OUTPUTS[kind]
    old, new = sample(rng, (40, 30), "f4"), sample(rng, (8, 9))
    first, second = save_all([old, new])
    cli.einsum("ij->ij", first, "-o", output, *flags)
    assert "--overwrite" in cli.refusal("einsum", "ij->ij", second, "-o", output, *flags)
    path = output.split(":")[0]
    os.chmod(path, 0o600)
    cli.einsum("ij->ij", second, "-o", output, "--overwrite", *flags)
    np.testing.assert_array_equal(load(output), new, strict=True)
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600


@pytest.mark.parametrize("kind", OUTPUTS)
def test_alpha_and_beta(cli, rng, kind, least):
    output, flags = OUTPUTS[kind]
    a, b = sample(rng, (131, 257)), sample(rng, (257, 97))
    job = ["ik,kj->ij", *save_all([a, b]), "-o", output]
    cli.einsum(*job, *flags, "--alpha", "0.75", least=least)
    assert_close(load(output), 0.75 * (a @ b))
    cli.einsum(*job, "--alpha", "-1.5", "--beta", "0.5", least=least)
    assert_close(load(output), (0.5 * 0.75 - 1.5) * (a @ b))


def describe(group):
    """Everything under an HDF5 group, as values that compare with `==`."""

    def plain(value):
        return repr(np.asarray(value).tolist()), np.asarray(value).dtype

    def attributes(item):
        return {key: plain(value) for key, value in item.attrs.items()}

    found = {group.name: attributes(group)}
    for name in group:
        link, path = group.get(name, getlink=True), f"{group.name.rstrip('/')}/{name}"
        if not isinstance(link, h5py.HardLink):
            found[path] = (getattr(link, "filename", None), link.path)
        elif isinstance(item := group[name], h5py.Group):
            found |= describe(item)
        elif isinstance(item, h5py.Dataset):
            storage = (item.chunks, item.maxshape, item.compression, item.shuffle)
            found[path] = (plain(item[()]), storage, attributes(item))
        else:
            found[path] = item.dtype
    return found


@pytest.fixture(params=["earliest", "latest", "earliest user-block", "latest ordered"])
def crowded(request, rng):
    """Writes `all.h5`, with two matrices among much else, and describes it."""
    libver, _, trait = request.param.partition(" ")
    options = {"user-block": {"userblock_size": 512}, "ordered": {"track_order": True}}
    with h5py.File("all.h5", "w", libver=libver, **options.get(trait, {})) as file:
        file.attrs.update(title="naïve", version=3, origin=[0.25, 0.5])
        file["A"] = sample(rng, (31, 17))
        file["A"].attrs["unit"] = "bohr"
        values = sample(rng, (17, 23))
        file.create_dataset("g/B", data=values, chunks=(5, 5), maxshape=(None, 23), compression=4)
        file["g"].attrs.update({f"note {number}": number / 8 for number in range(20)})
        file["g/names"] = ["one", "two", "três"]
        file["g/fixed"] = np.array([b"ab", b"cde"])
        file["records"] = np.array([(1, 0.5), (2, 1.5)], [("id", "i2"), ("weight", "f4")])
        file["type"] = np.dtype("f4")
        file["hard"] = file["g/B"]
        file["soft"] = h5py.SoftLink("/g/B")
        file["dangling"] = h5py.SoftLink("/nowhere")
        file["external"] = h5py.ExternalLink("elsewhere.h5", "/x")
        file.create_group("empty")
        for number in range(40):
            file[f"many/{number}"] = number / 4
    if trait == "user-block":
        with open("all.h5", "r+b") as file:
            file.write(b"a header of the user's own")
    with h5py.File("all.h5", "r") as file:
        return describe(file)


@pytest.mark.parametrize("flags", [[], ["--chunks", "8,8", "--compress"]], ids=["plain", "gzip"])
@pytest.mark.parametrize("name", ["/C", "/g/C", "/many/C", "/empty/C", "/new/C"])
def test_a_result_joins_the_file_of_its_inputs(cli, folder, crowded, name, flags):
    with h5py.File("all.h5", "r") as file:
        user_block = (folder / "all.h5").read_bytes()[: file.userblock_size]
    cli.einsum("ik,kj->ij", "all.h5:/A", "all.h5:/g/B", "-o", f"all.h5:{name}", *flags)
    with h5py.File("all.h5", "r+") as file:
        assert_close(file[name], file["A"][:] @ file["g/B"][:])
        after = describe(file)
        assert file["hard"] == file["g/B"]
        file["later"] = [0.5]
    assert after.keys() - crowded.keys() - {"/new"} == {name}
    assert {path: after.get(path) for path in crowded} == crowded
    assert (folder / "all.h5").read_bytes().startswith(user_block)
    assert os.listdir() == ["all.h5"]


def test_overwrite_replaces_only_the_array(cli, crowded):
    old = load("all.h5:/A")
    cli.einsum("ij->ji", "all.h5:/A", "-o", "all.h5:/A", "--overwrite")
    np.testing.assert_array_equal(load("all.h5:/A"), old.T)
    with h5py.File("all.h5", "r") as file:
        assert describe(file) | {"/A": None} == crowded | {"/A": None}


def test_many_results_join_one_file(cli, rng):
    values = sample(rng, (4, 3))
    [location] = save_all([values])
    for number in range(1, 21):
        cli.einsum("ij->ij", location, "-o", f"all.h5:/g/{number}", "--alpha", number)
    for number in range(1, 21):
        assert_close(load(f"all.h5:/g/{number}"), number * values)


@pytest.mark.parametrize("shape", [(1,), (64,), (65,), (4097,), (67, 65), (5, 7, 130)], ids=str)
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_libhdf5_can_search_and_change_the_chunk_index(cli, rng, shape, share):
    values = np.where(rng.random(shape) < share, sample(rng, shape), 0)
    chunks = ",".join("1" * len(shape))
    cli.run("convert", *save_all([values]), "out.h5:/t", "--chunks", chunks)
    with h5py.File("out.h5", "r+") as file:
        assert file["t"].id.get_num_chunks() == np.count_nonzero(values)
        np.testing.assert_array_equal(file["t"], values)
        file["t"][...] = values + 1
        file["other"] = np.arange(1000)
    np.testing.assert_array_equal(load("out.h5:/t"), values + 1)


@pytest.mark.parametrize("chunks", [(1500, 700), (1000, 64), (37, 1400)], ids=str)
def test_plain_chunks_are_written_in_parts(cli, rng, chunks):
    values = sample(rng, (1500, 1400))
    values[:, :704], values[:1000, 1000:] = 0, 0
    flags = ["--chunks", ",".join(map(str, chunks)), "--memory", "2MiB"]
    cli.run("convert", *save_all([values]), "out.h5:/t", *flags)
    with h5py.File("out.h5") as file:
        np.testing.assert_array_equal(file["t"], values)
        assert file["t"].id.get_num_chunks() == sum(
            values[at].any() for at in file["t"].iter_chunks()
        )
