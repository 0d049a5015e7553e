"""What an allocation is for."""

import enum


class Kind(enum.IntEnum):
    OTHER = 0
    PARAMETERS = 1
    GRADIENTS = 2
    OPTIMIZER = 3
    ACTIVATIONS = 4
    COMMUNICATION = 5
    TEMPORARIES = 6
    HELD = 7

    @property
    def label(self) -> str:
        return _LABELS.get(self, self.name.lower())


_LABELS = {
    Kind.OTHER: "other tensors",
    Kind.OPTIMIZER: "optimizer state",
    Kind.COMMUNICATION: "communication buffers",
    Kind.HELD: "freed but still held by a stream",
}
