"""Predicts a run on more cores than this machine has, from its work and its span.

The job really runs with as many threads as it would have, and logs each item of work with the
processor time that it took, and what it waited for. The log is then replayed on imagined cores:

- An item takes the time that it took here, or longer while more items run than there are cores.
- Items that move data share one memory bandwidth, and slow down together once that is used up.
- Handing work to a team, and waking a sleeping thread, take fixed times.

The replay knows nothing of caches, NUMA, locks in the operating system or a lower clock under
load. So its figures are predictions, and hopeful ones.
"""

import heapq
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from einstream import _native

# A thread, its processor time, a mark, the mark's group, and its threads or its bytes.
Line = tuple[int, float, str, int, float]

# A fork and its join, for each doubling of the team: 6 µs on 64 threads.
BARRIER_SECONDS = 1e-6
# From a transfer's submission until an I/O thread has it, and from its end until that is known.
WAKE_SECONDS = 30e-6


@dataclass
class Work:
    seconds: float
    bytes: float = 0.0


@dataclass
class Group:
    """Items that at most so many workers take, in order."""

    workers: int = 0
    items: list["Strand"] = field(default_factory=list)
    # For transfers: the thread whose I/O threads take them. A team has none.
    owner: int | None = None


@dataclass
class Start:
    group: Group


@dataclass
class Wait:
    group: Group


# What one worker does for one item, or what the calling thread does.
Strand = list[Work | Start | Wait]


@dataclass(frozen=True)
class Prediction:
    seconds: float
    # The processor time of all items, and the bytes that they move.
    work_seconds: float
    bytes: float
    # The part of that time in which the calling thread works between its teams and transfers.
    serial_seconds: float


def record(job: Callable[[], object]) -> Strand:
    """Runs `job`, and returns what its calling thread did."""
    _native.start_work_log()
    try:
        result = job()
    finally:
        lines = _native.stop_work_log()
    # Freeing the result is no part of the job.
    del result
    return parse(lines)


@dataclass
class _Visit:
    """A thread's stay in one group."""

    group: Group | None
    strand: Strand
    # Until it takes an item, its strand is only its preparation, and is in no group.
    has_item: bool = False


@dataclass
class _Thread:
    seconds: float
    visits: list[_Visit] = field(default_factory=list)
    is_waiting: bool = False
    # The strand in which traffic began, its length then, and the bytes.
    traffic: tuple[Strand, int, float] | None = None


def parse(lines: Sequence[Line]) -> Strand:
    root: Strand = []
    groups: defaultdict[int, Group] = defaultdict(Group)
    threads = {lines[0][0]: _Thread(lines[0][1], [_Visit(None, root)])}
    for number, seconds, mark, group_id, amount in lines[1:]:
        thread = threads.setdefault(number, _Thread(seconds))
        strand = thread.visits[-1].strand if thread.visits else []
        if not thread.is_waiting:
            strand.append(Work(seconds - thread.seconds))
        thread.seconds = seconds
        group = groups[group_id]
        if mark in ("fork", "submit"):
            group.workers = int(amount)
            group.owner = number if mark == "submit" else None
            strand.append(Start(group))
            # Here it then wakes its team, which on enough cores would be polling.
            thread.is_waiting = mark == "fork"
        elif mark == "enter":
            thread.is_waiting = False
            thread.visits.append(_Visit(group, []))
        elif mark == "item":
            _take_item(thread.visits[-1])
        elif mark == "leave":
            thread.visits.pop()
        elif mark in ("await", "resume"):
            thread.is_waiting = mark == "await"
            if thread.is_waiting and group.workers:
                strand.append(Wait(group))
        elif mark == "traffic":
            thread.traffic = (strand, len(strand), amount)
        elif thread.traffic:
            begun_in, start, moved = thread.traffic
            _spread(moved, begun_in[start:])
            thread.traffic = None
    return root


def _take_item(visit: _Visit) -> None:
    if visit.group is None:
        return
    if visit.has_item:
        visit.strand = []
    visit.has_item = True
    visit.group.items.append(visit.strand)


def _all_work(strand: Strand) -> Iterator[Work]:
    for step in strand:
        if isinstance(step, Work):
            yield step
        elif isinstance(step, Start):
            for item in step.group.items:
                yield from _all_work(item)


def _spread(moved: float, strand: Strand) -> None:
    """Shares bytes out among some work, in proportion to its time."""
    works = list(_all_work(strand))
    seconds = sum(work.seconds for work in works)
    for work in works:
        work.bytes += moved * work.seconds / seconds if seconds else 0.0


def replay(root: Strand, cores: int, bytes_per_second: float) -> Prediction:
    works = list(_all_work(root))
    seconds = _Replay(cores, bytes_per_second).run(root)
    return Prediction(
        seconds,
        work_seconds=sum(work.seconds for work in works),
        bytes=sum(work.bytes for work in works),
        serial_seconds=sum(step.seconds for step in root if isinstance(step, Work)),
    )


@dataclass
class _Workers:
    """A team at one piece of work, or the I/O threads of one executor."""

    free: int
    queue: deque[tuple[Strand, "_Progress"]] = field(default_factory=deque)


@dataclass
class _Progress:
    """How far a group has come."""

    items_left: int
    waiter: "_Runner | None" = None
    # The time from its end until the waiter goes on.
    latency: float = 0.0


@dataclass
class _Runner:
    steps: Iterator[Work | Start | Wait]
    workers: _Workers | None = None
    progress: _Progress | None = None


@dataclass
class _Clock:
    """Runners that all advance at one speed, by the reading at which each will be done."""

    now: float = 0.0
    due: list[tuple[float, int, float, _Runner]] = field(default_factory=list)
    # The bytes a second that they would move at full speed.
    demand: float = 0.0

    def next_in(self, speed: float) -> float:
        return (self.due[0][0] - self.now) / speed if self.due else math.inf


class _Replay:
    def __init__(self, cores: int, bytes_per_second: float) -> None:
        self.cores = cores
        self.bytes_per_second = bytes_per_second
        self.order = itertools.count()
        self.real, self.computing, self.moving = _Clock(), _Clock(), _Clock()
        self.progress: dict[int, _Progress] = {}
        self.io_threads: dict[tuple[int, int], _Workers] = {}
        self.ready: deque[_Runner] = deque()

    def run(self, root: Strand) -> float:
        self.ready.append(_Runner(iter(root)))
        clocks = (self.real, self.computing, self.moving)
        while True:
            while self.ready:
                self._resume(self.ready.popleft())
            if not any(clock.due for clock in clocks):
                return self.real.now
            running = len(self.computing.due) + len(self.moving.due)
            share = min(1.0, self.cores / max(running, 1))
            memory_share = self.bytes_per_second / max(self.moving.demand, self.bytes_per_second)
            speeds = (1.0, share, min(share, memory_share))
            waits = [clock.next_in(speed) for clock, speed in zip(clocks, speeds, strict=True)]
            for clock, speed in zip(clocks, speeds, strict=True):
                clock.now += min(waits) * speed
            first = clocks[waits.index(min(waits))]
            _, _, demand, runner = heapq.heappop(first.due)
            first.demand -= demand
            self.ready.append(runner)

    def _schedule(self, clock: _Clock, runner: _Runner, seconds: float, demand: float = 0) -> None:
        heapq.heappush(clock.due, (clock.now + seconds, next(self.order), demand, runner))
        clock.demand += demand

    def _resume(self, runner: _Runner) -> None:
        """Takes a runner on until it works, waits or ends."""
        for step in runner.steps:
            if isinstance(step, Start):
                self._start(step.group)
            elif isinstance(step, Wait):
                progress = self.progress[id(step.group)]
                if progress.items_left:
                    progress.waiter = runner
                    return
            elif step.seconds > 0:
                clock = self.moving if step.bytes else self.computing
                self._schedule(clock, runner, step.seconds, step.bytes / step.seconds)
                return
        if runner.workers and runner.progress:
            runner.progress.items_left -= 1
            if not runner.progress.items_left and runner.progress.waiter:
                self._schedule(self.real, runner.progress.waiter, runner.progress.latency)
            runner.workers.free += 1
            self._hand_out(runner.workers, 0.0)

    def _start(self, group: Group) -> None:
        if group.owner is None:
            latency = BARRIER_SECONDS * math.log2(group.workers) / 2
            workers = _Workers(group.workers)
        else:
            latency = WAKE_SECONDS
            key = (group.owner, group.workers)
            workers = self.io_threads.setdefault(key, _Workers(group.workers))
        progress = self.progress[id(group)] = _Progress(len(group.items), latency=latency)
        workers.queue.extend((item, progress) for item in group.items)
        self._hand_out(workers, latency)

    def _hand_out(self, workers: _Workers, latency: float) -> None:
        while workers.free and workers.queue:
            workers.free -= 1
            item, progress = workers.queue.popleft()
            self._schedule(self.real, _Runner(iter(item), workers, progress), latency)
