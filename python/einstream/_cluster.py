"""A job on `dask.distributed`. Workers get locations and a shard's number, and never data."""

from __future__ import annotations

import json
import os
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import distributed
import numpy as np

from einstream import _einsum, _native, _sources
from einstream._errors import RequestError, warn_if_inaccurate
from einstream._job import Job, Out
from einstream._keywords import Keywords
from einstream._progress import Bar
from einstream._staging import staging_for

_RETRIES = 3
_PULSE_SECONDS = 0.5


class _Shards:
    """All that a worker needs to run any shard. Its tensors travel as their locations."""

    def __init__(
        self, arguments: list[Any], out: Out, call: Any, keywords: Any, count: int
    ) -> None:
        self.arguments, self.out, self.call, self.keywords = arguments, out, call, keywords
        self.count, self.topic = count, f"einstream-{uuid.uuid4().hex}"

    def job(self, index: int, **changes: Any) -> Job:
        keywords: Any = {**self.keywords, "shard": (index, self.count), **changes}
        return _einsum._Call(tuple(self.arguments), self.out, *self.call).job(keywords)

    def run(self, index: int) -> dict[str, Any]:
        worker, last = distributed.get_worker(), time.monotonic()

        def tell(share: float) -> None:
            nonlocal last
            if time.monotonic() > last + _PULSE_SECONDS:
                last = time.monotonic()
                worker.log_event(self.topic, (index, share))

        # The worker runs as many shards at once as it has threads.
        memory = self.keywords.get("memory") or (worker.memory_manager.memory_limit or 0) // 2
        memory = _native.budget(str(memory) if memory else None) // worker.state.nthreads
        job = self.job(
            index, memory=memory, threads=self.keywords.get("threads") or 1, progress=tell
        )
        report: dict[str, Any] = json.loads(job.run_shard())
        return report


class ClusterJob(Job):
    """A job whose plan is that for one machine, and whose run is on many."""

    def __init__(
        self, node: _native.Node, out: Out, order: str, keywords: Keywords, cluster: Any
    ) -> None:
        # A folder in a bucket is for staging alone. Each machine spills to its own disk.
        is_in_bucket = _sources.is_url(keywords.get("scratch"))
        super().__init__(
            node, out, order, {**keywords, "scratch": None} if is_in_bucket else keywords
        )
        report = os.fspath(keywords.get("report") or ".json")
        if (
            isinstance(out, np.ndarray)
            or keywords.get("shard")
            or keywords.get("trace")
            or not report.endswith(".json")
        ):
            raise RequestError("client= takes no array as out=, no shard=, no trace= and no page")
        if out is None and (keywords.get("beta") or keywords.get("resume")):
            raise RequestError("beta= and resume= need an output file")
        self._keywords, self._cluster = keywords, cluster

    def _follow(self, client: Any, shards: _Shards) -> Sequence[dict[str, Any]]:
        """Runs all the shards, and returns their reports."""
        futures = client.map(shards.run, range(shards.count), pure=False, retries=_RETRIES)
        bar, shares = Bar(self._request.progress), dict.fromkeys(range(shards.count), 0.0)
        try:
            while not all(future.done() for future in futures):
                try:
                    distributed.wait(futures, timeout=_PULSE_SECONDS)
                except distributed.TimeoutError:
                    shares.update(event for _, event in client.get_events(shards.topic))
                    shares.update((at, 1.0) for at, own in enumerate(futures) if own.done())
                    bar.show(sum(shares.values()) / shards.count)
                client.gather([future for future in futures if future.status == "error"])
            reports: list[dict[str, Any]] = client.gather(futures)
            if all(report["missing_shards"] for report in reports):
                # The worker that was merging has died since the last shard looked.
                reports.append(client.submit(shards.run, 0, pure=False, retries=_RETRIES).result())
            return reports
        finally:
            bar.close()
            client.cancel(futures)

    def run(self) -> tuple[Any, str]:
        start, (client, count, arguments, places, call) = time.perf_counter(), self._cluster
        location = _sources.as_location(self._out)
        if location is not None and not self._keywords.get("resume"):
            # Refuses an output that exists, which to a shard may look like its own finished job.
            self.forecast()
        options = self._keywords.get("storage_options")
        place = _sources.Place(*_native.locate(location or f"{uuid.uuid4().hex}.zarr"))
        scratch = _sources.reached(self._keywords.get("scratch") or None, options, self._node)
        staging = staging_for(place, scratch, client)
        out = place if location else staging.place("result.zarr")

        # What the workers' own configuration says of accuracy must not count.
        configured = {own["key"]: own["value"] for own in json.loads(_native.configure([]))}
        keywords = {key: configured[key] for key in ("rtol", "atol", "precision")}
        keywords |= {key: own for key, own in self._keywords.items() if own is not None}
        for key in ("progress", "report", "scratch", "storage_options"):
            keywords.pop(key, None)
        try:
            arguments = [
                staging.stored(_sources.reached(argument, options)) if at in places else argument
                for at, argument in enumerate(arguments)
            ]
            count = max(1, sum(client.nthreads().values())) if count is None else count
            shards = _Shards(arguments, out, call, keywords, count)
            first = shards.job(0)
            first.forecast() if self._keywords.get("resume") else first.restart()
            reports = [own for own in self._follow(client, shards) if not own["missing_shards"]]
            if not reports:
                raise RequestError(
                    f"another run is writing {out.path}; wait for it, then resume=True"
                )
            result = _sources.open(out) if location else _sources.open(out).compute()
        except BaseException:
            if location is None:
                staging.remove()
            raise
        staging.remove()
        report = max(reports, key=lambda own: (own["flops"], own["bytes_read"]))
        text = json.dumps(
            {**report, "seconds": time.perf_counter() - start, "shards": count}, indent=2
        )
        if self._request.report is not None:
            Path(self._request.report).write_text(text + "\n", "utf-8")
        warn_if_inaccurate(report["warning"])
        return result, text
