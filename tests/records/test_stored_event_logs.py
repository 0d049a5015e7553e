"""Event logs of format 1 must stay readable.

`rankwise exec --device virtual-cuda --events` wrote those in `stored/events-1/`, for three worlds of two
ranks. Only the paths and the machine's name were changed. Never write them anew.
"""

from pathlib import Path

import msgspec

from rankwise.instruments.catalogue import is_communication
from rankwise.investigate.event_logs import read_event_logs
from rankwise.records import comm
from rankwise.session import event_log
from rankwise.session.supervisor.overseer.archive import StoredLog

FOLDER = Path(__file__).parent / "stored/events-1"


def assert_kept(stored, opened):
    """Later releases may add keys, and add to the end of a list that stands for a record."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_kept(value, opened[key])
    elif isinstance(stored, list):
        for index, value in enumerate(stored):
            assert_kept(value, opened[index])
    else:
        assert opened == stored


def test_the_verdicts_are_those_of_the_live_run():
    told = []
    for outcome in read_event_logs(FOLDER).outcomes:
        places = [(one.code, one.locations[0].line, one.ranks) for one in outcome.findings]
        told.append((outcome.status, places))
    assert told == [
        ("failed", [("dtype-mismatch", 13, (0, 1))]),
        ("failed", [("deadlock", 19, (0, 1))]),
        ("passed", []),
    ]


def test_no_value_is_lost():
    for path in FOLDER.iterdir():
        for frame in [frame for batch in StoredLog(path).batches() for frame in batch]:
            if frame[0] == event_log.ENTRY:
                again = event_log.encode(event_log.decode(frame))
                assert_kept(msgspec.json.decode(frame[1:]), msgspec.json.decode(again[1:]))
            elif is_communication(frame):
                again = comm.encode(comm.decode(frame[1:]))
                assert_kept(msgspec.msgpack.decode(frame[1:]), msgspec.msgpack.decode(again))


def test_each_position_keeps_its_meaning():
    """Events are stored as lists, so a field that is put among the others would shift them unnoticed."""
    log = StoredLog(FOLDER / "world-3e0d9a15b439-rank-0.events")
    events = [comm.decode(frame[1:]) for batch in log.batches() for frame in batch if is_communication(frame)]
    *_, reduce, receive = [event for event in events if isinstance(event, comm.CommEvent)]
    assert (reduce.op, reduce.backend, str(reduce.inputs[0])) == ("all_reduce", "nccl", "float32[2]")
    assert (receive.op, receive.peer, receive.tag, receive.inputs) == ("recv", 1, 0, ())
    assert (receive.communicator, receive.connects, receive.pickled) == ("pair", True, False)
    assert (receive.origin.api, receive.origin.lines[0]) == ("recv", ("/a/project/train.py", 19))
