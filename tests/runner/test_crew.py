"""What a rank posts does not wake its supervisor, and still arrives whole and in time."""

import functools
import os
import signal

import pytest

from rankwise.launch.crew import Crew, Exited, Published, Sent, Terminal
from rankwise.launch.template import Template

LARGER_THAN_A_PIPE = bytes(range(256)) * 20_000


def follow_script(script, uplink):
    for way, frame in script:
        getattr(uplink, way)(frame)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def template():
    template = Template.start()
    yield template
    template.close()


def heard_from(template, *script):
    with open(os.devnull) as nothing:
        terminal = Terminal(nothing.fileno(), nothing.fileno())
        crew = Crew([template], [0], functools.partial(follow_script, script), terminal)
    heard = []
    while crew.running:
        heard += crew.poll(0.02)
    *before, last = heard
    assert isinstance(last, Exited)
    return before


def test_what_is_posted_comes_after_earlier_events_and_before_later_messages(template):
    script = [("publish", b"\0event"), ("post", b"first"), ("post", b"second"), ("send", b"last")]
    expected = [Published(0, [b"\0event"]), Sent(0, b"first"), Sent(0, b"second"), Sent(0, b"last")]
    for _ in range(20):
        assert heard_from(template, *script) == expected


@pytest.mark.parametrize("frame", [b"small", LARGER_THAN_A_PIPE], ids=["small", "large"])
def test_what_is_posted_outlives_the_rank(template, frame):
    assert heard_from(template, ("post", frame)) == [Sent(0, frame)]
