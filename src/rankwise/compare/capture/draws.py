"""Random numbers: seeding them, noticing them, and taking them out of a comparison."""

import contextlib
import functools
import math
import random
import zlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

from rankwise._torch.forking import has_chosen_seed

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_ATTENTION_DROPOUT_POSITION = 4
_VECTOR_SPREAD = 0.02


def seed(rank: int, *, has_run_user_code: bool) -> None:
    """Makes a program that sets no seed repeatable. Its ranks still draw apart, as they would have."""
    if not has_run_user_code:
        random.seed(rank)
        np.random.seed(rank)
    if not has_chosen_seed():
        torch.manual_seed(rank)


def generator_state(device: torch.device) -> bytes:
    if device.type in ("cpu", "meta"):
        return torch.get_rng_state().numpy().tobytes()
    state: torch.Tensor = torch.get_device_module(device).get_rng_state(device)
    return state.numpy().tobytes()


@contextlib.contextmanager
def without_dropout() -> Iterator[None]:
    attend = F.scaled_dot_product_attention

    def keep_all(input: torch.Tensor, *_args: object, **_kwargs: object) -> torch.Tensor:
        return input

    @functools.wraps(attend)
    def attend_to_all(*args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) > _ATTENTION_DROPOUT_POSITION:
            args = (*args[:_ATTENTION_DROPOUT_POSITION], 0.0, *args[_ATTENTION_DROPOUT_POSITION + 1 :])
        kwargs.pop("dropout_p", None)
        return attend(*args, **kwargs)

    replacements: dict[str, Any] = dict.fromkeys(_DROPOUTS, keep_all)
    with mock.patch.multiple(F, scaled_dot_product_attention=attend_to_all, **replacements):
        yield


def weights_for(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Depends on nothing else, so every rank of every run on every machine makes the same."""
    spread = _VECTOR_SPREAD if len(shape) < 2 else 1 / math.sqrt(max(1, *shape[1:], math.prod(shape[2:])))
    words = np.random.PCG64(zlib.crc32(name.encode())).random_raw(math.ceil(math.prod(shape) / 4))
    values = words.view("<i2")[: math.prod(shape)].astype(np.float32)
    values *= math.sqrt(3) * spread / 2**15
    return torch.from_numpy(values).reshape(shape)
