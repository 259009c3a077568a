"""Fixtures for tests of buckets and web servers, all of which are on loopback."""

import itertools
import json
import os
import sys
from pathlib import Path

import pytest

import servers

sys.path.append(str(Path(__file__).parent.parent / "cli"))
from command import Command

_NUMBERS = itertools.count()


@pytest.fixture(autouse=True)
def no_credentials(tmp_path_factory, monkeypatch):
    """The user's own credentials and proxies stay out, and an endpoint that is forgotten is here."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("user")))
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{servers.HOST}:{servers.free_port()}")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def bucket(s3_port, no_credentials):
    return servers.Bucket(s3_port, f"bucket-{next(_NUMBERS)}")


@pytest.fixture
def proxy(s3_port):
    with servers.Proxy(s3_port) as proxy:
        yield proxy


@pytest.fixture
def reach(proxy, monkeypatch):
    """Has every bucket reached through the proxy. It is a function that sets more options."""

    def set_options(**options):
        monkeypatch.setenv("EINSTREAM_STORAGE_OPTIONS", json.dumps(proxy.options | options))

    set_options()
    return set_options


@pytest.fixture
def web():
    with servers.WebServer() as server:
        yield server


@pytest.fixture(scope="session")
def cli():
    return Command()
