"""After the rendezvous, links every machine to the first."""

import importlib.metadata
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

import msgspec

from rankwise._torch.comm.rendezvous import Meeting
from rankwise.launch.link import Link
from rankwise.launch.network import address_towards, is_loopback, listen
from rankwise.session.job import Task
from rankwise.session.machines import protocol
from rankwise.session.machines.agent import Agent
from rankwise.session.machines.cluster import Cluster, Follower
from rankwise.session.machines.rendezvous import Rendezvous, UnderTorchrun
from rankwise.support.errors import UsageError

_JOIN_SECONDS = 60
_HELLO_SECONDS = 2


def join(
    rendezvous: Rendezvous | UnderTorchrun, ranks: int, describe_task: Callable[[Task], Any]
) -> Cluster | Agent:
    """The first machine gets the cluster to lead, and each other its agent. `ranks` is this one's share."""
    try:
        meeting = rendezvous.meet()
        address = _reachable_address(meeting, rendezvous.address())
        if meeting.machine == 0:
            return Cluster(address, ranks, _accept_followers(meeting, address), describe_task)
        return _follow(meeting, address, ranks)
    except UsageError:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise UsageError(
            f"the machines did not meet at {rendezvous.host}:{rendezvous.port}: {reason}"
        ) from error


def _reachable_address(meeting: Meeting, address: str) -> str:
    """The machine that hosts the rendezvous may know it only by a name that leads to loopback."""
    meeting.store.set(f"rankwise/address/{meeting.machine}", address)
    others = (meeting.store.get(f"rankwise/address/{index}").decode() for index in range(meeting.machines))
    outside = next((other for other in others if not is_loopback(other)), None)
    return address_towards(outside) if outside and is_loopback(address) else address


def _accept_followers(meeting: Meeting, address: str) -> list[Follower]:
    token = secrets.token_hex(16)
    followers: dict[int, Follower] = {}
    deadline = time.monotonic() + _JOIN_SECONDS
    with listen(address) as listener:
        meeting.store.set("rankwise/leader", f"{address} {listener.getsockname()[1]} {token}")
        while len(followers) < meeting.machines - 1:
            listener.settimeout(max(deadline - time.monotonic(), 0.001))
            link = Link(listener.accept()[0])
            hello = _hello(link)
            if hello is None or hello.token != token or not 0 < hello.machine < meeting.machines:
                link.close()
                continue
            followers[hello.machine] = Follower(link, hello)
    for follower in followers.values():
        if follower.hello.version != _version():
            reason = f"{follower} has Rankwise {follower.hello.version}, and machine 0 has {_version()}"
            for other in followers.values():
                other.send(protocol.Refusal(reason))
            raise UsageError(reason)
    return [followers[machine] for machine in sorted(followers)]


def _hello(link: Link) -> protocol.Hello | None:
    try:
        reports = [protocol.decode_report(frame) for frame in link.receive(_HELLO_SECONDS)]
    except msgspec.DecodeError:
        return None
    return next((report for report in reports if isinstance(report, protocol.Hello)), None)


def _follow(meeting: Meeting, address: str, ranks: int) -> Agent:
    host, port, token = meeting.store.get("rankwise/leader").decode().split()
    link = Link(socket.create_connection((host, int(port)), _JOIN_SECONDS))
    name = f"{socket.gethostname()}, {address}"
    link.send(protocol.encode(protocol.Hello(token, meeting.machine, name, ranks, _version())))
    return Agent(link, address, f"machine 0 ({host})", meeting)


def _version() -> str:
    return importlib.metadata.version("rankwise")
