"""Servers on loopback: S3, a plain web server, and a proxy that adds delay and faults.

The S3 server is MinIO if the variable MINIO names that program, and otherwise moto.
"""

import contextlib
import dataclasses
import http.client
import http.server
import os
import random
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
from pathlib import Path

HOST = "127.0.0.1"
KEY = "tester"
SECRET = "a-secret-that-must-never-show"

# moto's conditional puts are atomic only if it serves one request at a time.
MOTO = f"""
import sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import run_simple

application = create_backend_app("s3")
lock = threading.Lock()

def one_at_a_time(environment, start_response):
    with lock:
        return [b"".join(application(environment, start_response))]

run_simple("{HOST}", int(sys.argv[1]), one_at_a_time, threaded=True)
"""

START_SECONDS = 60


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def _wait_for(port, process):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        connection = http.client.HTTPConnection(HOST, port)
        with contextlib.suppress(OSError), contextlib.closing(connection):
            connection.request("GET", "/")
            if connection.getresponse().status < 500:
                return
        time.sleep(0.1)
    raise RuntimeError("the S3 server did not start")


@contextlib.contextmanager
def s3_server(folder):
    """Runs an S3 server that keeps its data in `folder`, and gives its port."""
    port = free_port()
    variables = {"AWS_EC2_METADATA_DISABLED": "true", "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    variables |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(folder)}
    if minio := os.environ.get("MINIO"):
        line = [minio, "server", str(Path(folder, "data")), "--address", f"{HOST}:{port}"]
    else:
        line = [sys.executable, "-c", MOTO, str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(line, env=os.environ | variables, **quiet) as process:
        try:
            _wait_for(port, process)
            yield port
        finally:
            process.kill()


def options_for(port):
    """The storage options that reach an S3 server, or its proxy, at `port`."""
    return {"endpoint_url": f"http://{HOST}:{port}", "key": KEY, "secret": SECRET}


class Bucket:
    """A new bucket, as boto3 sees it."""

    def __init__(self, port, name):
        import boto3
        import botocore.config

        self.name = name
        self.url = f"s3://{name}"
        # With its keys, its region and these defaults given, boto3 asks nobody else.
        self.client = boto3.client(
            "s3",
            endpoint_url=f"http://{HOST}:{port}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
            config=botocore.config.Config(signature_version="s3v4", defaults_mode="legacy"),
        )
        self.client.create_bucket(Bucket=name)

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return [item["Key"] for page in pages for item in page.get("Contents", [])]

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def upload(self, name):
        """Copies a local file or folder to the key of the same name, and returns its URL."""
        for path in [Path(name), *Path(name).rglob("*")]:
            if path.is_file():
                self.put(path.as_posix(), path.read_bytes())
        return f"{self.url}/{name}"

    def download(self, name, folder):
        """Copies the object `name`, or all below it, into `folder`, and returns the copy's path."""
        for key in self.keys(name):
            if key == name or key.startswith(f"{name}/"):
                path = Path(folder, key)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.get(key))
        return Path(folder, name)


@dataclasses.dataclass
class Request:
    method: str
    # With its query.
    path: str
    headers: dict


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        length = int(self.headers.get("content-length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            self.close_connection = True
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers)
        self.server.requests.append(request)
        self.server.unanswered.add(self)
        try:
            self.treat(request, body)
        finally:
            self.server.unanswered.remove(self)

    def treat(self, request, body):
        server = self.server
        fault = server.fault_for(request)
        time.sleep(server.delay)
        if isinstance(fault, int):
            self.reply(fault, {}, b"")
            return
        self.close_connection = fault is not None
        if fault == "reset":
            return
        if fault == "stall":
            self.wait_for_client()
            return
        status, headers, content = server.answer(self, request, body)
        if fault == "lost":
            return
        self.reply(status, headers, content, is_cut=fault in ("cut", "trickle"))
        if fault == "trickle":
            self.wait_for_client()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_PROPFIND = serve

    def wait_for_client(self):
        """Says nothing until the client gives up."""
        self.connection.recv(1)

    def reply(self, status, headers, content, is_cut=False):
        self.send_response_only(status)
        for name, value in ({"content-length": len(content)} | headers).items():
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if is_cut else content)


class _Server(http.server.ThreadingHTTPServer):
    """Serves from a `with` block, and notes each request.

    `fault_for(request)` gives None, a status to answer with, or one of these:
    - `reset`: the connection is closed at once;
    - `stall`: there is no answer;
    - `lost`: the request is carried out, and then the connection is closed;
    - `cut`: half of the answer is sent, and then the connection is closed;
    - `trickle`: half of the answer is sent, and no more.
    """

    request_queue_size = 1024

    def __init__(self):
        super().__init__((HOST, 0), _Handler)
        self.port = self.server_address[1]
        self.url = f"http://{HOST}:{self.port}"
        self.requests = []
        self.unanswered = set()
        self.delay = 0
        self.calm_down()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *arguments):
        if not isinstance(sys.exc_info()[1], OSError):
            super().handle_error(*arguments)

    def wait_until_idle(self):
        """Returns when all that a client has sent before it died is carried out."""
        while self.unanswered:
            time.sleep(0.01)

    def calm_down(self):
        self.fault_for = lambda _: None

    def fail_at_random(self, share, seed):
        """Gives `share` of all requests a fault. Returns the list in which those are noted."""
        generator = random.Random(seed)
        faults = []

        def fault_for(_):
            if generator.random() >= share:
                return None
            fault = generator.choice([500, 503, "reset", "stall", "lost", "cut", "trickle"])
            faults.append(fault)
            return fault

        self.fault_for = fault_for
        return faults


class Proxy(_Server):
    """Passes requests on to the server at `port`."""

    def __init__(self, port):
        super().__init__()
        self._port = port
        self.options = options_for(self.port)

    def answer(self, handler, request, body):
        if not hasattr(handler, "upstream"):
            handler.upstream = http.client.HTTPConnection(HOST, self._port)
        handler.upstream.request(request.method, request.path, body or None, request.headers)
        response = handler.upstream.getresponse()
        headers = {name.lower(): value for name, value in response.getheaders()}
        for name in ("connection", "transfer-encoding"):
            headers.pop(name, None)
        return response.status, headers, response.read()


class WebServer(_Server):
    """Serves the files of the working folder, by ranges, and lists nothing."""

    has_ranges = True

    def answer(self, handler, request, _body):
        path = Path(urllib.parse.unquote(request.path.partition("?")[0]).lstrip("/"))
        if request.method not in ("GET", "HEAD"):
            return 405, {}, b""
        if not path.is_file():
            return 404, {}, b""
        content = path.read_bytes()
        headers = {
            "etag": f'"{hash(content)}"',
            "last-modified": handler.date_time_string(path.stat().st_mtime),
        }
        if request.headers.get("if-match", headers["etag"]) != headers["etag"]:
            return 412, {}, b""
        if "range" not in request.headers or not self.has_ranges:
            return 200, headers, content
        first, last = request.headers["range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, len(content) - int(last))
        end = min(int(last) + 1, len(content)) if first and last else len(content)
        if start >= end:
            return 416, {"content-range": f"bytes */{len(content)}"}, b""
        headers["content-range"] = f"bytes {start}-{end - 1}/{len(content)}"
        return 206, headers, content[start:end]
