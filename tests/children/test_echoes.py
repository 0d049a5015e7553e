"""Logs written out by hand, for orders of reading that processes do not give on demand."""

import pytest

from rankwise.devices.device import Device
from rankwise.instruments.scope import Scope
from rankwise.session import event_log
from rankwise.session.messages import Failure
from rankwise.session.supervisor.overseer.worlds import Worlds


@pytest.mark.parametrize("order", [("parent", "child"), ("child", "parent")], ids="-".join)
def test_a_parent_that_fails_with_its_child_is_an_echo_whichever_is_read_first(order):
    worlds = Worlds(Scope(Device("cpu", "cpu", "gloo", 2), 1))
    family = {"parent": {"pid": 10}, "child": {"pid": 11, "ancestors": (10,)}}
    for name in order:
        member = worlds.admit(event_log.Hello(machine="here", program=name, rank=0, **family[name]))
        entries = [event_log.Failed(Failure(message=f"the {name}'s error")), event_log.Left()]
        worlds.hear(member, map(event_log.encode, entries))
    (casualty,) = worlds.poll(0).casualties
    assert "the child's error" in casualty.message
