"""Each device's default generator. Seeding does not start the device."""

import secrets
from collections.abc import Iterable

import torch

from rankwise.virtual import state
from rankwise.virtual.library import native
from rankwise.virtual.state import DeviceLike


def generator_of(device: DeviceLike = None) -> torch.Generator:
    generator: torch.Generator = torch.ops.rankwise_virtual.default_generator(state.index_of(device))
    return generator


def manual_seed(seed: int) -> None:
    generator_of().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    native().rankwise_seed_all(int(seed) % 2**64)


def seed() -> None:
    generator_of().seed()


def seed_all() -> None:
    manual_seed_all(secrets.randbits(53))


def initial_seed() -> int:
    state.start()
    return generator_of().initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    state.start()
    return generator_of(device).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(state.count)]


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    generator_of(device).set_state(new_state)


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, new_state in enumerate(new_states):
        set_rng_state(new_state, index)
