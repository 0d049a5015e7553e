"""What a test knows about the rank that it runs in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh


@dataclass
class World:
    rank: int
    size: int
    device: "torch.device"
    backend: str
    tmp_path: Path
    """An empty folder that the ranks share. It is removed when the test ends."""

    def mesh(
        self, *shape: int | Sequence[int], mesh_dim_names: Sequence[str] | None = None, **named: int
    ) -> "DeviceMesh":
        """A mesh over all ranks: `mesh()`, `mesh(2, 2)` or `mesh(dp=2, tp=-1)`, where -1 takes the rest."""
        from torch.distributed.device_mesh import init_device_mesh

        if named and (shape or mesh_dim_names):
            raise ValueError("give a mesh's sizes by position or by name, not both")
        given = [size for part in shape for size in ([part] if isinstance(part, int) else part)]
        sizes = given or list(named.values()) or [self.size]
        if sizes.count(-1) == 1 and (others := -math.prod(sizes)) > 0 and self.size % others == 0:
            sizes[sizes.index(-1)] = self.size // others
        if math.prod(sizes) != self.size or min(sizes) < 1:
            raise ValueError(f"a mesh of shape {tuple(sizes)} does not fit {self.size} ranks")
        names = tuple(mesh_dim_names or named) or None
        return init_device_mesh(self.device.type, tuple(sizes), mesh_dim_names=names)
