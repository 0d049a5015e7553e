"""On every machine but the first: runs the ranks that the leader asks for, and relays all that they do."""

from collections.abc import Callable
from typing import Any

import msgspec

from rankwise.devices.device import Device
from rankwise.launch.link import Link
from rankwise.launch.template import TemplateError
from rankwise.records.run import Outcome
from rankwise.session.job import Job, Task
from rankwise.session.machines import protocol
from rankwise.session.supervisor.blame import lost_machine_finding
from rankwise.session.supervisor.site import LocalSite
from rankwise.support.errors import UsageError

_TICK_SECONDS = 0.01


class Agent:
    def __init__(self, link: Link, address: str, leader: str, meeting: object) -> None:
        self.address = address
        self.leader = leader
        self.is_alone = False
        """The leader was lost, so that this machine must do the telling."""
        self._link = link
        self._meeting = meeting  # This machine may host the store, which slower machines still need.
        self._sites: dict[int, LocalSite] = {}

    def serve(
        self,
        make_task: Callable[[Any], Task],
        find_device: Callable[[str, int], Device],
        open_site: Callable[[Device, range], LocalSite],
    ) -> protocol.Goodbye:
        """Until the leader says how the run ended, or is lost. No rank outlives this call."""

        def assign(command: protocol.Assign) -> None:
            terms, ranks = command.terms, command.placement.ranks
            fields = msgspec.structs.asdict(terms)
            fields.update(task=make_task(terms.task), device=find_device(terms.device, len(ranks)))
            job = Job(**fields)
            if command.site not in self._sites:
                self._sites[command.site] = open_site(job.device, ranks)
            self._sites[command.site].assign(job, command.placement)

        try:
            return self._relay(assign)
        except (UsageError, TemplateError, msgspec.DecodeError) as error:
            self._link.send(protocol.encode(protocol.Refusal(str(error))))
            raise UsageError(str(error)) from error
        finally:
            for site in self._sites.values():
                site.close()
            self._link.close()

    def _relay(self, assign: Callable[[protocol.Assign], None]) -> protocol.Goodbye:
        while not (reason := self._link.why_lost):
            for command in map(protocol.decode_command, self._link.receive(_TICK_SECONDS)):
                if isinstance(command, protocol.Goodbye):
                    return command
                if isinstance(command, protocol.Refusal):
                    raise UsageError(command.reason)
                if isinstance(command, protocol.Assign):
                    assign(command)
                elif command.site in self._sites:
                    self._obey(command)
            for key, site in self._sites.items():
                for news in site.poll(0):
                    self._link.send(protocol.encode(protocol.Relayed(key, news)))
        self.is_alone = True
        finding = lost_machine_finding(f"{self.leader} was lost: {reason}")
        outcome = Outcome(test="", status="failed", message=finding.headline, findings=(finding,))
        return protocol.Goodbye(1, outcome)

    def _obey(self, command: protocol.Tell | protocol.Signal | protocol.AskStacks | protocol.Close) -> None:
        site = self._sites[command.site]
        match command:
            case protocol.Tell():
                site.tell(command.rank, command.order)
            case protocol.Signal():
                site.signal(command.rank, command.number)
            case protocol.AskStacks():
                self._link.send(protocol.encode(protocol.Stacks(command.site, site.stacks(command.ranks))))
            case protocol.Close():
                self._sites.pop(command.site).close()
