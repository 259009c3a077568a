"""Credentials, refusals, objects that change, and secrets."""

import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr

import einstream as es
from command import TIMEOUT_SECONDS, heed_interrupts
from references import assert_close, sample
from servers import KEY, SECRET

# The status of a command that was interrupted.
STOPPED = 4


@pytest.fixture
def values(rng):
    values = sample(rng, (600, 500))
    np.save("a.npy", values)
    zarr.create_array("a.zarr", data=values, chunks=(100, 100))
    zarr.create_array("sharded.zarr", data=values, chunks=(50, 50), shards=(300, 250))
    return values


def signers(proxy):
    """The keys that requests were signed with; None for those that were not."""
    headers = [request.headers.get("authorization") for request in proxy.requests]
    return {header and header.split("Credential=")[1].split("/")[0] for header in headers}


def test_storage_options_reach_every_function(bucket, proxy, values):
    url = bucket.upload("a.npy")
    given = {"storage_options": proxy.options}
    assert_close(es.einsum("ij->j", url, **given), values.sum(axis=0))
    assert_close(es.einsum("ij->j", url, lazy=True, **given).compute(), values.sum(axis=0))
    assert_close(es.plan("ij->j", url, **given)(url), values.sum(axis=0))
    assert_close(es.matmul(url, values[0], **given), values @ values[0])
    assert_close(es.tensordot(url, url, **given), (values**2).sum())
    assert_close(es.compute(url, **given)[0], values)
    assert es.verify("ij->ij", values, result=url, **given)
    assert_close(pickle.loads(pickle.dumps(es.open(url, **given))).compute(), values)
    assert signers(proxy) == {KEY}


def test_an_output_is_reached_like_an_operand_in_its_bucket(bucket, proxy, values):
    tensor = es.open(bucket.upload("a.npy"), storage_options=proxy.options)
    assert_close(tensor.T.compute(f"{bucket.url}/t.zarr").compute(), values.T)
    first, second = es.compute(-tensor, tensor.T, out=[f"{bucket.url}/n.zarr", None])
    assert_close(first.compute(), -values)
    assert_close(second, values.T)
    quantized = es.quantize(tensor, "int8", out=f"{bucket.url}/q.zarr")
    np.testing.assert_array_equal(quantized.dequantize(), es.quantize(values, "int8").dequantize())


def test_options_as_s3fs_takes_them(bucket, proxy, values):
    nested = {"endpoint_url": proxy.url, "region_name": "us-east-1"}
    options = {"key": KEY, "secret": SECRET, "anon": False, "client_kwargs": nested}
    assert_close(es.open(bucket.upload("a.npy"), storage_options=options).compute(), values)


def test_credentials_from_variables(cli, bucket, proxy, values, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    assert_close(cli.printed("ij->", bucket.upload("a.npy")), values.sum())
    assert signers(proxy) == {KEY}


def test_credentials_from_a_profile(cli, bucket, proxy, values, monkeypatch):
    folder = Path.home() / ".aws"
    folder.mkdir()
    (folder / "credentials").write_text(
        "[default]\naws_access_key_id = nobody\naws_secret_access_key = wrong\n"
        f"# Ours.\n[lab]\naws_access_key_id={KEY}\naws_secret_access_key = {SECRET}\n"
    )
    (folder / "config").write_text(f"[profile lab]\nendpoint_url = {proxy.url}\n")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    # Should the profile's endpoint be overlooked, the request goes no further than this.
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    assert_close(cli.printed("ij->", bucket.upload("a.npy")), values.sum())
    assert signers(proxy) == {KEY}


def test_with_no_credentials_access_is_anonymous(bucket, proxy, values):
    url = bucket.upload("a.npy")
    options = {"endpoint_url": proxy.url}
    with pytest.raises(OSError, match=r"a\.npy.*403.*no credentials"):
        es.open(url, storage_options=options)
    resource = f"arn:aws:s3:::{bucket.name}/*"
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": resource}
    policy = {"Version": "2012-10-17", "Statement": [rule]}
    bucket.client.put_bucket_policy(Bucket=bucket.name, Policy=json.dumps(policy))
    assert_close(es.open(url, storage_options=options).compute(), values)
    assert signers(proxy) == {None}


@pytest.mark.parametrize("provider", ["gs", "az"])
def test_other_providers_are_read_anonymously(web, values, provider):
    """The web server stands in for them, which have the same plain requests for objects."""
    Path("shelf").mkdir()
    os.rename("a.npy", "shelf/a.npy")
    options = {"endpoint_url": web.url, "account_name": "account"}
    assert_close(es.open(f"{provider}://shelf/a.npy", storage_options=options).compute(), values)
    assert not any("authorization" in request.headers for request in web.requests)


def test_a_folders_settings_cannot_choose_the_server(cli, bucket, proxy, web, reach, values):
    for text in [f'endpoint_url = "{web.url}"', f'[storage_options]\nendpoint_url = "{web.url}"']:
        Path("einstream.toml").write_text(text)
        cli.attempt("info", bucket.upload("a.npy"))
    assert not web.requests


@pytest.mark.parametrize("name", ["a.zarr", "sharded.zarr"])
@pytest.mark.parametrize("can_list", [True, False])
def test_a_chunk_that_is_refused_is_not_absent(bucket, proxy, reach, values, name, can_list):
    def refuse(request):
        is_listing = "list-type" in request.path
        return 403 if request.path.endswith("/c/1/1") or (is_listing and not can_list) else None

    proxy.fault_for = refuse
    tensor = es.open(bucket.upload(name))
    assert_close(tensor[:100].compute(), values[:100])
    with pytest.raises(OSError, match=f"{name}/c/1/1: the server answered 403"):
        tensor.sum().compute()


def test_a_lasting_failure_names_the_object_and_the_status(bucket, proxy, reach, values):
    reach(retries=2)
    proxy.fault_for = lambda request: 503 if request.path.endswith("/c/2/3") else None
    with pytest.raises(OSError, match=r"a\.zarr/c/2/3: the server answered 503.*3 attempts"):
        es.einsum("ij->", bucket.upload("a.zarr"))
    assert sum(request.path.endswith("/c/2/3") for request in proxy.requests) == 3


def test_what_is_missing_is_named(bucket, reach):
    for url in [f"{bucket.url}/none.npy", f"{bucket.url}/none.zarr", "s3://no-such-bucket/a.zarr"]:
        with pytest.raises(FileNotFoundError, match=url):
            es.open(url)


@pytest.mark.parametrize(
    ("name", "key"),
    [("a.npy", "a.npy"), ("a.zarr", "a.zarr/c/5/4"), ("sharded.zarr", "sharded.zarr/c/1/1")],
)
def test_an_object_that_changes_fails_the_run(bucket, proxy, reach, values, name, key):
    plan = es.plan("ij->", bucket.upload(name))
    content = bytearray(bucket.get(key))
    content[len(content) // 2] ^= 1

    def change_first(request):
        # The start of a file is read to open it, which a run does first.
        is_opening = key == name and request.headers.get("range", "").startswith("bytes=0-")
        if request.method == "GET" and request.path.endswith(key) and not is_opening:
            bucket.put(key, bytes(content))

    proxy.fault_for = change_first
    with pytest.raises(es.Error, match=f"{key}.* changed"):
        plan.run()


def test_an_object_that_was_replaced_between_runs_is_read_anew(bucket, reach, values):
    for name in ["a.npy", "a.zarr"]:
        tensor = es.open(bucket.upload(name))
        assert_close(tensor.compute(), values)
        np.save("a.npy", -values)
        zarr.open_array("a.zarr")[...] = -values
        bucket.upload(name)
        assert_close(tensor.compute(), -values)
        zarr.open_array("a.zarr")[...] = values


@pytest.mark.parametrize("fault", [None, 403, 500, "reset", "cut"])
def test_no_secret_is_shown(cli, bucket, proxy, reach, values, fault):
    reach(retries=1, token=None)
    bucket.upload("a.npy")
    signed = bucket.client.generate_presigned_url(
        "get_object", {"Bucket": bucket.name, "Key": "a.npy"}
    )
    signature = signed.partition("X-Amz-Signature=")[2][:64]
    if fault is not None:
        signed = proxy.url + signed[signed.index(f"/{bucket.name}") :]
    proxy.fault_for = lambda _: fault
    job = ["ij,ij->ij", signed, f"{bucket.url}/a.npy", "-o", f"{bucket.url}/c.zarr"]
    shown = ""
    for line in [
        ["plan", *job],
        ["plan", *job, "--json"],
        ["info", signed, "--json"],
        ["einsum", *job, "--report", "r.html", "--trace", "t.json", "--shard", "0/2"],
        ["einsum", *job, "--report", "r.json", "--shard", "1/2"],
        ["config"],
    ]:
        done = cli.attempt(*line, env=os.environ | {"EINSTREAM_LOG": "trace"})
        assert done.returncode == 0 or fault is not None, done.stderr
        shown += done.stdout + done.stderr
        shown += "".join(str(bucket.get(key)) for key in bucket.keys(".c"))
    shown += "".join(path.read_text() for path in Path().glob("?.[hj]*"))
    assert f"{bucket.name}/a.npy" in shown
    assert not [secret for secret in (SECRET, signature, "X-Amz") if secret in shown]
    assert "is ignored" not in shown


def test_wrong_options_are_refused_without_their_values():
    for options in [SECRET, {"secert": SECRET}, {"secret": SECRET.encode()}, {"retries": SECRET}]:
        with pytest.raises(es.Error, match="storage.option") as refusal:
            es.open("s3://bucket/a.npy", storage_options=options)
        assert SECRET not in str(refusal.value)


@pytest.mark.parametrize("during", ["zarr.json", "/c/1/1", "c.zarr/c/"])
@pytest.mark.parametrize("is_python", [False, True])
def test_an_interrupt_ends_a_wait_for_the_server(
    cli, bucket, proxy, reach, values, during, is_python
):
    reach(read_timeout=10 * TIMEOUT_SECONDS)
    is_waiting = threading.Event()

    def stall(request):
        if during in request.path:
            is_waiting.set()
        return "stall" if is_waiting.is_set() else None

    proxy.fault_for = stall
    url, out = bucket.upload("a.zarr"), f"{bucket.url}/c.zarr"
    script = f"import einstream; einstream.einsum('ij->ji', {url!r}, out={out!r})"
    line = (
        [sys.executable, "-c", script]
        if is_python
        else cli.line("einsum", "ij->ji", url, "-o", out)
    )
    with subprocess.Popen(
        line,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=heed_interrupts,  # noqa: PLW1509
    ) as process:
        try:
            assert is_waiting.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) in (STOPPED, -signal.SIGINT), process.stderr.read()
        finally:
            process.kill()
    assert "c.zarr/zarr.json" not in bucket.keys("c.zarr")
