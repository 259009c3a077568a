"""The manual's snippets with URLs run, on a bucket of the name that they use."""

import shlex
from pathlib import Path

import h5py
import numpy as np
import pytest

import einstream as es
import servers
from manual import snippets


@pytest.fixture(autouse=True)
def my_bucket(rng, s3_port, reach):
    bucket = servers.Bucket(s3_port, "my-bucket")
    a, b = rng.standard_normal((2, 64, 64))
    np.save("b.npy", b)
    with h5py.File("a.h5", "w") as file:
        file["A"] = a
    bucket.upload("a.h5")
    bucket.upload("b.npy")
    (Path.home() / ".aws").mkdir()
    profile = f"[lab]\naws_access_key_id={servers.KEY}\naws_secret_access_key={servers.SECRET}"
    (Path.home() / ".aws/credentials").write_text(profile)
    return bucket


def test_snippets(cli, my_bucket):
    for snippet in snippets("sh", has_urls=True):
        for line in snippet.values[0].splitlines():
            cli.run(*shlex.split(line)[1:])
    for snippet in snippets("python", has_urls=True):
        exec(snippet.values[0], {"es": es})  # noqa: S102
    assert {"c.zarr/zarr.json", "means.zarr/zarr.json"} <= set(my_bucket.keys())
