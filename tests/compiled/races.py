"""Missing waits in and around compiled code. With `waits`, each is its own correct twin."""

import torch
import torch.distributed as dist


def streams():
    """The current stream, and another that has waited for it."""
    module = torch.get_device_module()
    side = module.Stream()
    side.wait_stream(module.current_stream())
    return module.current_stream(), side


def ones(*shape):
    return torch.ones(*shape, device=torch.accelerator.current_accelerator())


@torch.compile(dynamic=False)
def fused(values):
    doubled = values * 2
    return doubled.sin()


def before(waits):
    values = ones(64)
    main, side = streams()
    with side:
        values.add_(1)
    if waits:
        main.wait_stream(side)
    fused(values)


def after(waits):
    values = ones(64)
    main, side = streams()
    with side:
        result = fused(values)
    if waits:
        main.wait_stream(side)
    result.sum()


@torch.compile(fullgraph=True)
def on_two_streams(values, side, waits):
    module = torch.get_device_module(values.device)
    ready, done = module.Event(), module.Event()
    ready.record()
    with module.stream(side):
        ready.wait()
        early = values.exp()
        done.record()
    if waits:
        module.current_stream().wait_event(done)
    late = early + 1
    return late.cos()


def inside(waits):
    on_two_streams(ones(64), streams()[1], waits)


def collective(waits):
    values = ones(64)
    work = dist.all_reduce(values, async_op=True)
    if waits:
        work.wait()
    fused(values)
    work.wait()


@torch.compile
def scaled(weight, values):
    product = weight * values
    return product.sum()


def backward(waits):
    weight, values = ones(64).requires_grad_(), ones(64)
    loss = scaled(weight, values)
    main, side = streams()
    with side:
        values.data.mul_(3)
    if waits:
        main.wait_stream(side)
    loss.backward()


@torch.compile(dynamic=True)
def of_columns(matrix, count):
    return matrix[:, :count].tanh()


def columns(waits):
    """The twin needs no wait: it reads other columns than those that are written."""
    matrix = ones(6, 10)
    with streams()[1]:
        matrix[:, 4:].fill_(2)
    of_columns(matrix, 4 if waits else 5)


@torch.compile(dynamic=False)
def joined(values, count):
    both = torch.cat([values[:count].neg(), values[-2:] * 2])
    return both.sum()


def masked(waits):
    values = ones(64)
    with streams()[1]:
        values[32:48].sub_(1)
    joined(values, 32 if waits else 33)


@torch.compile(dynamic=False)
def raise_rows(matrix, count):
    matrix[:count] += 1


def rows(waits):
    matrix = ones(8, 8)
    with streams()[1]:
        matrix[4:].amax()
    raise_rows(matrix, 4 if waits else 5)


def rewritten(waits):
    """Inductor writes the other rows back too, which would undo this change to them."""
    matrix = ones(8, 8)
    main, side = streams()
    with side:
        matrix[4:].neg_()
    if waits:
        main.wait_stream(side)
    raise_rows(matrix, 4)


@torch.compile(dynamic=False)
def looked_up(table, indices):
    return table[indices] * 2


def indexed(waits):
    table, indices = ones(8, 8), ones(3).long()
    main, side = streams()
    with side:
        table.zero_()
    if waits:
        main.wait_stream(side)
    looked_up(table, indices)


def picked(waits):
    """Only a write to the whole table races: which rows are picked is not known."""
    table, indices = ones(8, 8), ones(3).long()
    with streams()[1]:
        table[4 if waits else 0 :].fill_(5)
    looked_up(table, indices)


@torch.compile(dynamic=False)
def enlarged(images):
    return torch.nn.functional.interpolate(images[:1], scale_factor=2.0)


def resampled(waits):
    images = ones(2, 1, 4, 4)
    with streams()[1]:
        images[1 if waits else 0, 0, 2].exp_()
    enlarged(images)


def tiled(matrix):
    return matrix[:4].repeat(2, 1)


@torch.compile(dynamic=False, fullgraph=True)
def either_way(choice, matrix):
    return torch.cond(choice, tiled, lambda matrix: matrix + 1, (matrix,))


def in_a_branch(waits):
    choice, matrix = ones(1).bool(), ones(8, 8)
    with streams()[1]:
        matrix[4 if waits else 3].cos_()
    either_way(choice, matrix)


def unaligned(waits):
    """A GPU would copy the second view, gaps and all, to align it."""
    matrix = ones(8, 9)
    fused(matrix[:, :3])
    with streams()[1]:
        matrix[:, :3].div_(2)
    fused(matrix[:, 3:6] if waits else matrix[:, 2:5])


EXPECTED = {
    before: ("values.add_(1)", "doubled = values * 2"),
    after: ("return doubled.sin()", "result.sum()"),
    inside: ("early = values.exp()", "late = early + 1"),
    collective: ("work = dist.all_reduce(values, async_op=True)", "doubled = values * 2"),
    backward: ("values.data.mul_(3)", "product = weight * values"),
    columns: ("matrix[:, 4:].fill_(2)", "return matrix[:, :count].tanh()"),
    masked: ("values[32:48].sub_(1)", "both = torch.cat([values[:count].neg(), values[-2:] * 2])"),
    rows: ("matrix[4:].amax()", "matrix[:count] += 1"),
    rewritten: ("matrix[4:].neg_()", "matrix[:count] += 1"),
    indexed: ("table.zero_()", "return table[indices] * 2"),
    picked: ("table[4 if waits else 0 :].fill_(5)", "return table[indices] * 2"),
    resampled: (
        "images[1 if waits else 0, 0, 2].exp_()",
        "return torch.nn.functional.interpolate(images[:1], scale_factor=2.0)",
    ),
    in_a_branch: ("matrix[4 if waits else 3].cos_()", "return matrix[:4].repeat(2, 1)"),
    unaligned: ("matrix[:, :3].div_(2)", "doubled = values * 2"),
}
"""The lines of the earlier access and of the later one."""


def run(names, waits):
    for name in names:
        globals()[name](waits)
        torch.accelerator.synchronize()
