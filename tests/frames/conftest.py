import pytest

KIT = """
import functools

import torch
import torch.distributed as dist


def checked(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def apply_to_tensors(action, data):
    if isinstance(data, dict):
        return {key: apply_to_tensors(action, value) for key, value in data.items()}
    return action(data)


def as_given(data):
    return data


def _gather_one(tensor):
    if tensor.ndim == 0:
        tensor = tensor.clone()[None]
    gathered = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor)  # gathers
    return torch.cat(gathered)


class Engine:
    @checked
    @torch.no_grad()
    def gather(self, tensor):
        tensor = as_given(tensor)
        return apply_to_tensors(_gather_one, tensor)

    def train(self, batch):
        gradient = torch.ones(2)
        dist.all_reduce(gradient)
        return gradient


def step(optimizer):
    optimizer.step()  # steps


def load(device_type):
    return torch.ones(1, device=f"{device_type}:0")  # loads


def add_one(x):
    x.add_(1)  # adds


def add_one_aside(x):
    with torch.Stream(x.device):
        x.add_(1)  # adds aside


def start_sum(x):
    return dist.all_reduce(x, async_op=True)


def sum_and_halve(x):
    work = start_sum(x)
    x.div_(2)
    work.wait()


def sum_and_forget(x):
    dist.all_reduce(x, async_op=True)


def loss(x):
    logits = x.repeat(1024, 512)  # repeats
    shares = logits.softmax(-1)  # normalises
    return (shares * logits).sum()  # multiplies
"""


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder of installed packages that holds the library `kit`."""
    folder = tmp_path_factory.mktemp("environment") / "site-packages"
    (folder / "kit").mkdir(parents=True)
    (folder / "kit" / "__init__.py").write_text(KIT)
    return str(folder)
