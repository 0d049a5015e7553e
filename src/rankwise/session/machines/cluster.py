"""The other machines, as the leading one sees them."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from rankwise.launch import crew
from rankwise.launch.link import Link
from rankwise.launch.process.stacks import Stack
from rankwise.records.run import Outcome
from rankwise.session.job import Job, Placement, Task
from rankwise.session.machines import protocol
from rankwise.session.messages import Order
from rankwise.session.supervisor.site import Lost, SiteNews

_STACK_SECONDS = 1.0


class Follower:
    """One link, which carries the news of all that machine's sites."""

    def __init__(self, link: Link, hello: protocol.Hello) -> None:
        self.link = link
        self.hello = hello
        self.inboxes: defaultdict[int, list[protocol.Report]] = defaultdict(list)
        self._refusal = ""

    def __str__(self) -> str:
        return f"machine {self.hello.machine} ({self.hello.name})"

    @property
    def why_lost(self) -> str:
        return self._refusal or self.link.why_lost

    def send(self, command: protocol.Command) -> None:
        self.link.send(protocol.encode(command))

    def sort_mail(self, timeout: float) -> None:
        for frame in self.link.receive(timeout):
            try:
                report = protocol.decode_report(frame)
            except msgspec.DecodeError as error:
                report = protocol.Refusal(f"it sent what cannot be read ({error})")
            if isinstance(report, protocol.Refusal):
                self._refusal = report.reason
            elif not isinstance(report, protocol.Hello) and report.site in self.inboxes:
                self.inboxes[report.site].append(report)


class RemoteSite:
    """Some ranks on another machine. A `Site`."""

    def __init__(
        self, follower: Follower, key: int, ranks: range, describe_task: Callable[[Task], Any]
    ) -> None:
        self.running = list(ranks)
        self._ranks = ranks
        self._follower = follower
        self._key = key
        self._inbox = follower.inboxes[key]
        self._describe_task = describe_task

    def assign(self, job: Job, placement: Placement) -> None:
        fields = {name: getattr(job, name) for name in protocol.JobTerms.__struct_fields__}
        fields.update(task=self._describe_task(job.task), device=job.device.name)
        terms = protocol.JobTerms(**fields)
        self._follower.send(protocol.Assign(self._key, terms, placement))

    def tell(self, rank: int, order: Order) -> None:
        self._follower.send(protocol.Tell(self._key, rank, order))

    def signal(self, rank: int, number: int) -> None:
        self._follower.send(protocol.Signal(self._key, rank, int(number)))

    def poll(self, timeout: float) -> list[SiteNews]:
        self._follower.sort_mail(0 if self._inbox else timeout)
        news: list[SiteNews] = []
        for report in self._inbox:
            if isinstance(report, protocol.Relayed) and report.news.rank in self._ranks:
                news.append(report.news)
                if isinstance(report.news, crew.Exited) and report.news.rank in self.running:
                    self.running.remove(report.news.rank)
        self._inbox.clear()
        if reason := self._follower.why_lost:
            news += [Lost(rank, f"{self._follower} was lost: {reason}") for rank in self.running]
            self.running.clear()
        return news

    def stacks(self, ranks: Sequence[int]) -> dict[int, Stack]:
        self._follower.send(protocol.AskStacks(self._key, list(ranks)))
        deadline = time.monotonic() + _STACK_SECONDS
        while time.monotonic() < deadline and not self._follower.why_lost:
            self._follower.sort_mail(0.02)
            for report in self._inbox:
                if isinstance(report, protocol.Stacks):
                    self._inbox.remove(report)
                    return report.stacks
        return {}

    def close(self) -> None:
        self._follower.send(protocol.Close(self._key))
        self._follower.inboxes.pop(self._key, None)


class Cluster:
    def __init__(
        self, address: str, ranks: int, followers: list[Follower], describe_task: Callable[[Task], Any]
    ) -> None:
        self.address = address
        self._followers = followers
        self._offers = [ranks, *(follower.hello.ranks for follower in followers)]
        self._describe_task = describe_task
        self._keys = itertools.count()

    @property
    def offered_ranks(self) -> int:
        return sum(self._offers)

    @property
    def is_whole(self) -> bool:
        return not any(follower.why_lost for follower in self._followers)

    def shares(self, size: int) -> list[range]:
        """Each machine's ranks: what it offered, or else an even share. Machines with none are left out."""
        machines = len(self._offers)
        even = [size // machines + (machine < size % machines) for machine in range(machines)]
        counts = self._offers if self.offered_ranks == size else even
        starts = itertools.accumulate(counts, initial=0)
        return [range(start, start + count) for start, count in zip(starts, counts, strict=False) if count]

    def remote_sites(self, size: int) -> list[RemoteSite]:
        pairs = zip(self._followers, self.shares(size)[1:], strict=False)
        return [
            RemoteSite(follower, next(self._keys), ranks, self._describe_task) for follower, ranks in pairs
        ]

    def close(self, exit_status: int, outcome: Outcome | None = None) -> None:
        for follower in self._followers:
            follower.send(protocol.Goodbye(exit_status, outcome))
        for follower in self._followers:
            follower.link.close()
