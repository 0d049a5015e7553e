"""Writes snapshots in the schema of `torch.cuda.memory._snapshot`, since no GPU is at hand to do it."""

import pickle

MiB = 2**20
TORCH = "/opt/venv/lib/python3.12/site-packages/torch"


def python(line, path="/jobs/train.py", name="main"):
    return [{"filename": path, "line": line, "name": name}]


def native(*names):
    return [{"filename": "??", "line": 0, "name": name} for name in names]


def in_backward(*names):
    return native("c10::cuda::malloc(int)", *names, "torch::autograd::Engine::evaluate_function(int)")


def in_optimizer(line):
    return python(1, f"{TORCH}/optim/adam.py", "_multi_tensor_adam") + python(line)


class Allocator:
    """Gives each block a segment of its own, and reuses the addresses of those that were released."""

    def __init__(self, first_address=0x7F00_0000_0000):
        self.events = []
        self.blocks = {}
        self.cache = []
        self.allocated = [0]
        """After each event."""
        self._next_address = first_address
        self._spare_addresses = []

    def alloc(self, size, frames=()):
        self._next_address += 2**36
        address = self._spare_addresses.pop() if self._spare_addresses else self._next_address
        rounded = -(-size // 512) * 512
        self.blocks[address] = {
            "address": address,
            "size": rounded,
            "requested_size": size,
            "state": "active_allocated",
            "frames": list(frames),
        }
        self.event("alloc", addr=address, size=size, frames=list(frames))
        return address

    def free(self, address, *, held=False, frames=()):
        block = self.blocks[address]
        block["state"] = "active_pending_free"
        self.event("free_requested", addr=address, size=block["requested_size"], frames=list(frames))
        if not held:
            self.release(address)

    def release(self, address):
        self.event("free_completed", addr=address, size=self.blocks.pop(address)["requested_size"])
        self._spare_addresses.append(address)

    def event(self, action, **fields):
        self.events.append({"action": action, "stream": 0, "time_us": 10**15 + len(self.events), **fields})
        live = (block for block in self.blocks.values() if block["state"] == "active_allocated")
        self.allocated.append(sum(block["requested_size"] for block in live))

    def snapshot(self, *, skip=0, device=0):
        """`skip` drops the oldest events, as the ring buffer does."""
        groups = [[dict(block)] for block in self.blocks.values()] + self.cache
        segments = [
            {
                "device": device,
                "address": blocks[0]["address"],
                "total_size": sum(block["size"] for block in blocks),
                "blocks": blocks,
            }
            for blocks in groups
        ]
        return {"segments": segments, "device_traces": [*[[]] * device, self.events[skip:]]}


def write(path, snapshot):
    path.write_bytes(pickle.dumps(snapshot.snapshot() if isinstance(snapshot, Allocator) else snapshot))
    return path


def training(activations=64 * MiB):
    """Weights, then activations that a temporary tops, then a lesser peak."""
    allocator = Allocator()
    allocator.alloc(16 * MiB, python(3))
    saved = [allocator.alloc(activations // 8, python(10)) for _ in range(8)]
    allocator.free(allocator.alloc(40 * MiB, python(11)))
    for address in saved:
        allocator.free(allocator.alloc(4, python(12)))
        allocator.free(address)
    later = [allocator.alloc(4 * MiB, python(20)) for _ in range(8)]
    for address in later:
        allocator.free(allocator.alloc(4, python(12)))
        allocator.free(address)
    return allocator
