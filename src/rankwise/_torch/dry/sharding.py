"""Spares a dry run work that DTensor repeats for each tensor of a foreach operator."""

from types import SimpleNamespace
from typing import Any

from rankwise._torch.patching import patch_on_import, replace


def search_arguments_once() -> None:
    """For each of a list's tensors, torch searches the whole call for those that have strided shards."""

    def patch(module: Any) -> None:
        def remembers(original: Any) -> Any:
            latest: list[tuple[Any, Any]] = [(None, None)]

            def propagate(strategy: Any, schema: Any) -> None:
                searched, found = latest[0]
                if searched is not schema:
                    strided = [spec for spec in schema.args_spec if is_strided(spec)]
                    found = SimpleNamespace(args_spec=strided)
                    latest[0] = (schema, found)
                original(strategy, found)

            return propagate

        def is_strided(spec: Any) -> bool:
            return any(isinstance(placement, module._StridedShard) for placement in spec.placements)

        replace(module, "_propagate_use_strided_shard_flag", remembers, optional=True)

    patch_on_import("torch.distributed.tensor._sharding_prop", patch)
