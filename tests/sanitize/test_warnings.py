"""Lost results, lost gradients and replicas that differ."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.sanitize.programs import BOTH, correct, faulty


def warns(code, **options):
    return faulty(code, severity="warning", **options)


@warns("lost-result", devices=BOTH, says="so table keeps its old value")
def test_contiguous_makes_a_copy(world, fixed):
    table = torch.ones(2, 3, device=world.device)
    table = table if fixed else table.t()
    dist.all_reduce(table.contiguous())  # fault


@warns("lost-result")
def test_a_copy_in_a_variable_that_is_never_read(world, fixed):
    model = nn.Linear(2, 2).to(torch.float32 if fixed else torch.bfloat16)
    for parameter in model.parameters():
        wide = parameter.data.float()
        dist.broadcast(wide, 0)  # fault


@warns("lost-result")
def test_a_helper_that_rebinds_its_argument(world, fixed):
    def reduce_in_place(tensor):
        tensor = tensor.contiguous()
        dist.all_reduce(tensor)  # fault

    table = torch.ones(2, 3) if fixed else torch.ones(2, 3).t()
    reduce_in_place(table)


@warns("lost-result")
def test_receiving_into_indexed_rows(world, fixed):
    table, rows = torch.ones(4, 2), slice(0, 2) if fixed else [0, 1]
    if world.rank == 0:
        dist.send(table[rows], 1)
    else:
        dist.recv(table[rows], 0)  # fault


@warns("lost-result")
def test_an_asynchronous_call_on_a_copy(world, fixed):
    table = torch.ones(2, 3) if fixed else torch.ones(2, 3).t()
    work = dist.all_reduce(table.contiguous(), async_op=True)  # fault
    work.wait()


@warns("lost-result", says="so grid[:, 1] keeps")
def test_a_batch_that_receives_into_a_copy(world, fixed):
    grid, row = torch.ones(1 if fixed else 3, 2), torch.ones(2)
    ops = [
        dist.P2POp(dist.isend, grid[:, 0].contiguous(), 1 - world.rank),
        dist.P2POp(dist.isend, torch.ones(2), 1 - world.rank),
        dist.P2POp(dist.irecv, grid[:, 1].contiguous(), 1 - world.rank),  # fault
        dist.P2POp(op=dist.irecv, tensor=row, peer=1 - world.rank),
    ]
    for work in dist.batch_isend_irecv(ops):
        work.wait()


@warns("lost-result")
def test_gathering_into_copies_of_chunks(world, fixed):
    table = torch.ones(2, 2)
    dist.all_gather([part.contiguous() for part in table.unbind(int(not fixed))], torch.ones(2))  # fault


@correct()
def test_batches_whose_buffers_are_kept(world):
    def from_a_loop(rows):
        ops = [dist.P2POp(dist.isend, torch.ones(2), 1 - world.rank) for _ in rows]
        for row in rows:
            ops += [dist.P2POp(dist.irecv, row.contiguous(), 1 - world.rank)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()

    def through_the_op(column):
        receive = dist.P2POp(dist.irecv, column.contiguous(), 1 - world.rank)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(2), 1 - world.rank), receive]):
            work.wait()
        column.copy_(receive.tensor)

    def start(table):
        return dist.all_reduce(table.contiguous(), async_op=True)

    from_a_loop([torch.ones(2), torch.ones(2)])
    through_the_op(torch.ones(2, 2)[:, 0])
    start(torch.ones(2, 2).t()).get_future().wait()


@warns("lost-result")
def test_objects_received_into_a_temporary_list(world, fixed):
    name = "run" if world.rank == 0 else None
    if fixed:
        dist.broadcast_object_list(names := [name], 0)
        return names
    return dist.broadcast_object_list([name], 0)  # fault


@warns("lost-result", says="returns its result")
def test_a_functional_collective_taken_for_in_place(world, fixed):
    from torch.distributed import _functional_collectives as functional

    tensor = torch.ones(2)
    if fixed:
        tensor = functional.all_reduce(tensor, "sum", dist.group.WORLD)
    else:
        functional.all_reduce(tensor, "sum", dist.group.WORLD)  # fault
    dist.barrier()
    return tensor.tolist()


@correct()
def test_results_that_are_kept_or_not_wanted(world):
    table, holder = torch.ones(2, 3), {"rows": [torch.ones(2)]}
    dist.all_reduce(torch.zeros(1))
    unread = [torch.empty(2, 3), torch.empty(2, 3)]
    dist.all_gather(unread, table)
    dist.all_gather([table[0], table[1]], torch.ones(3))
    dist.broadcast_object_list([None], 0)
    dist.all_reduce(table.clone())
    dist.all_reduce(table.view(-1)[2:].contiguous())
    dist.all_reduce(holder["rows"][0].to(torch.float32))
    dist.broadcast(table.t().contiguous() if world.rank == 0 else torch.empty(3, 2), 0)
    if world.rank == 0:
        dist.reduce(table.t().contiguous(), 1)
    else:
        total = table.t().contiguous()
        dist.reduce(total, 1)
        table.copy_(total.t())
    return dist.all_reduce(table.div(2), async_op=True).get_future().wait()


@warns("lost-gradient", devices=BOTH)
def test_features_gathered_for_a_contrastive_loss(world, fixed):
    encoder, scale = nn.Linear(2, 2).to(world.device), torch.ones((), device=world.device, requires_grad=True)
    features = encoder(torch.ones(2, device=world.device))
    pool = [torch.empty_like(features) for _ in range(2)]
    with torch.no_grad():
        dist.all_gather(pool, features)  # fault
    if fixed:
        pool[world.rank] = features
    (torch.cat(pool) * scale).sum().backward()


@warns("lost-gradient")
def test_a_pipeline_that_sends_no_gradient_back(world, fixed):
    stage, hidden = nn.Linear(2, 2), torch.empty(2)
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.1)
    if world.rank == 0:
        output = stage(torch.ones(2))
        dist.send(output, 1)  # fault
        if fixed:
            dist.recv(hidden, 1)
            output.backward(hidden)
    else:
        dist.recv(hidden, 0)
        stage(hidden.requires_grad_()).sum().backward()
        if fixed:
            dist.send(hidden.grad, 0)
    optimizer.step()


@warns("lost-gradient", says="they are not summed")
def test_backward_through_an_in_place_all_reduce(world, fixed):
    hidden = nn.Linear(2, 2)(torch.ones(2)) * 1
    dist.all_reduce(hidden)  # fault
    (hidden * (1 if fixed else 1 + world.rank)).sum().backward()


@faulty("lost-gradient")
def test_a_loss_with_no_graph_is_explained(world, fixed):
    features = nn.Linear(2, 2)(torch.ones(2))
    pool = [torch.empty(2), torch.empty(2)]
    dist.all_gather(pool, features)  # fault
    (features if fixed else torch.cat(pool)).sum().backward()


@correct()
def test_logging_and_teachers_lose_no_gradient(world):
    student, teacher = DistributedDataParallel(nn.Linear(2, 2)), nn.Linear(2, 2)
    optimizer = torch.optim.SGD(student.parameters(), lr=0.1)
    pool = [torch.empty(2), torch.empty(2)]
    dist.all_gather(pool, student.module(torch.ones(2)))
    for _ in range(2):
        dist.all_gather(pool, teacher(torch.ones(2)))
        loss = (student(torch.rand(2)) - pool[0].detach()).square().sum()
        shown = loss.clone()
        dist.all_reduce(shown)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss)


@warns("replica-divergence", devices=BOTH, says="after optimizer step 1: weight")
def test_the_forward_pass_bypasses_ddp(world, fixed):
    model = DistributedDataParallel(nn.Linear(2, 2).to(world.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    (model if fixed else model.module)(
        torch.full((2,), 1.0 + world.rank, device=world.device)
    ).sum().backward()
    optimizer.step()  # fault


@warns("replica-divergence")
def test_a_scheduler_that_steps_on_one_rank(world, fixed):
    model = DistributedDataParallel(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(14):
        model(torch.rand(2)).sum().backward()
        optimizer.step()  # fault
        if step == 9 and (fixed or world.rank == 0):
            optimizer.param_groups[0]["lr"] /= 2


@warns("replica-divergence")
def test_a_checkpoint_loaded_on_one_rank_after_wrapping(world, fixed):
    model = DistributedDataParallel(nn.Linear(2, 2, bias=False))
    if fixed or world.rank == 0:
        model.module.load_state_dict({"weight": torch.ones(2, 2)})  # fault


@warns("replica-divergence", says="between 0 and 1 optimizer steps")
def test_a_step_that_one_rank_skips(world, fixed):
    model = DistributedDataParallel(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.rand(2)).sum().backward()
    if fixed or world.rank == 0:
        optimizer.step()  # fault


@warns("replica-divergence")
def test_gradients_averaged_by_hand_from_different_starts(world, fixed):
    torch.manual_seed(0 if fixed else world.rank)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2) * world.rank).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.data)
    optimizer.step()  # fault


@correct()
def test_replicas_that_part_on_purpose(world):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        with model.no_sync():
            model(torch.rand(3, 2)).square().sum().backward()
        optimizer.step()
        for parameter in model.parameters() if step % 2 else ():
            dist.all_reduce(parameter.data)
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

    local, averager = DistributedDataParallel(nn.Linear(2, 2)), PeriodicModelAverager(period=3)
    optimizer = torch.optim.SGD(local.parameters(), lr=0.1)
    for _ in range(2):
        local.module(torch.rand(2)).sum().backward()
        optimizer.step()
        averager.average_parameters(local.parameters())
    tuned = DistributedDataParallel(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(tuned.parameters(), lr=0.1)
    tuned(torch.rand(2)).sum().backward()
    optimizer.step()
    if world.rank == 0:
        nn.init.zeros_(tuned.module.weight)
