"""A job on one machine meets without the name server, whose silence would cost each rank five seconds."""

import subprocess
import sys

# Points this thread's resolver at a socket of the test's, and counts what arrives there.
PROGRAM = """
import contextlib, ctypes, select, socket, struct
from rankwise._torch.comm.stores import host_store, reach_store

server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("127.0.0.1", 0))

class State(ctypes.Structure):
    _fields_ = [("retrans", ctypes.c_int), ("retry", ctypes.c_int), ("options", ctypes.c_ulong),
                ("nscount", ctypes.c_int), ("first_server", ctypes.c_ubyte * 16)]

libc = ctypes.CDLL(None)
libc.__res_init()
libc.__res_state.restype = ctypes.POINTER(State)
state = libc.__res_state().contents
state.retrans, state.retry, state.nscount = 1, 1, 1
address = struct.pack("!H4s8x", server.getsockname()[1], socket.inet_aton("127.0.0.1"))
state.first_server[:] = struct.pack("H", socket.AF_INET) + address

def was_asked():
    return bool(select.select([server], [], [], 0)[0])

hosted = host_store(socket.create_server(("127.0.0.1", 0)))
reach_store("127.0.0.1", hosted.port).set("key", "value")
print(hosted.get("key").decode(), was_asked())
with contextlib.suppress(OSError):
    socket.getnameinfo(("::ffff:127.0.0.1", 0), socket.NI_NAMEREQD)
print(was_asked())
"""


def test_the_store_sends_no_query_and_later_lookups_still_do():
    ran = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True)
    assert ran.stdout.split() == ["value", "False", "True"]
    assert "hostname" not in ran.stderr
