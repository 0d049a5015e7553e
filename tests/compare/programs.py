"""Small programs for two ranks. Each is right as it stands, and wrong with `fault=True`."""

import copy
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from rankwise.compare.capture import observer


class SumForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, group):
        dist.all_reduce(total := values.clone(), group=group)
        return total

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def make_model(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), *middle or [nn.Tanh()], nn.Linear(8, 6))


def batches(world, *, split=True, steps=2):
    data = torch.randn(steps, 2, 8, 6, generator=torch.Generator().manual_seed(1)).to(world.device)
    return data.chunk(world.size, dim=2)[world.rank] if split else data


def average_gradients(parameters, world):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)
        parameter.grad /= world.size


def train(model, data, optimizer=None, before_step=lambda: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for inputs, targets in data:
        F.mse_loss(model(inputs), targets).backward()
        before_step()
        optimizer.step()
        optimizer.zero_grad()


def summed_gradients(world, fault=False):
    model = make_model()
    wrapped = DistributedDataParallel(model)
    train(wrapped, batches(world), before_step=lambda: model[2].weight.grad.mul_(world.size if fault else 1))


def unsummed_gradient(world, fault=False):
    model = make_model()
    synchronised = list(model.parameters())[fault:]
    train(model, batches(world), before_step=lambda: average_gradients(synchronised, world))


class _RowParallel(nn.Linear):
    is_bias_inside = False

    def forward(self, inputs):
        if self.is_bias_inside:
            return SumForward.apply(super().forward(inputs), None)
        return SumForward.apply(F.linear(inputs, self.weight), None) + self.bias


def _keep(module, name, values):
    setattr(module, name, nn.Parameter(values.detach().clone()))


def bias_on_each_rank(world, fault=False):
    """The hidden units are dealt out in turn, so no rank's are next to each other."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), _RowParallel(8, 6))
    model[2].is_bias_inside = fault
    _keep(model[0], "weight", model[0].weight[world.rank :: world.size])
    _keep(model[2], "weight", model[2].weight[:, world.rank :: world.size])
    train(model, batches(world, split=False))


class _Gathering(nn.Linear):
    order = 1

    def forward(self, inputs):
        own = super().forward(inputs)
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own.detach())
        parts[dist.get_rank()] = own
        return torch.cat(parts[:: self.order], dim=-1)[:, : self.out_features]


def _gathering_model(world, width):
    torch.manual_seed(0)
    model = nn.Sequential(_Gathering(6, width, bias=False), nn.Tanh(), nn.Linear(width, 6))
    padded = F.pad(model[0].weight, (0, 0, 0, -width % world.size), value=0.3)
    _keep(model[0], "weight", padded.chunk(world.size)[world.rank])
    return model


def gathered_backwards(world, fault=False):
    model = _gathering_model(world, 8)
    model[0].order = -1 if fault else 1
    train(model, batches(world, split=False))


def padded_rows(world, fault=False):
    model = _gathering_model(world, 7)
    factor = 1 + fault * world.rank
    train(model, batches(world, split=False), before_step=lambda: model[0].weight.grad.mul_(factor))


def nan_on_one_rank(world, fault=False):
    model = make_model()
    if fault and world.rank == 1:
        model[1].register_forward_hook(lambda _module, _inputs, output: output.log())
    train(DistributedDataParallel(model), batches(world))


def blank_buffer(world, fault=False):
    model = make_model(nn.BatchNorm1d(8).eval())
    model[1].register_buffer("rank", torch.tensor(world.rank if not fault else 0))
    model[1].running_var.fill_(0 if fault and world.rank else 2)
    train(model, batches(world), before_step=lambda: average_gradients(model.parameters(), world))


def experts_in_a_list(world, fault=False):
    """No module holds the experts, and each is sent its tokens in an order of its own."""
    torch.manual_seed(0)
    experts = [nn.Linear(6, 6) for _ in range(2)]
    own = experts if world.size == 1 else [experts[world.rank]]
    parameters = [parameter for expert in own for parameter in expert.parameters()]

    def model(tokens):
        sent = torch.cat([tokens[0::2], tokens[1::2]])
        if world.size == 1:
            done = torch.cat([expert(part) for expert, part in zip(own, sent.chunk(2), strict=True)])
        else:
            received = all_to_all_single(torch.empty_like(sent), sent)
            done = all_to_all_single(torch.empty_like(sent), own[0](received.flip(0)).flip(0).contiguous())
        return torch.stack(done.chunk(2), dim=1).flatten(0, 1)

    def scale():
        for parameter in parameters if not fault else ():
            parameter.grad /= world.size

    train(model, batches(world), torch.optim.SGD(parameters, lr=0.1), scale)


def same_experts_everywhere(world, fault=False):
    torch.manual_seed(0)
    experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
    if world.size > 1:
        experts = nn.ModuleList([experts[0 if fault else world.rank]])
    model = nn.ModuleDict({"experts": experts})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train(
        lambda x: SumForward.apply(sum(e(x) for e in experts), None), batches(world, split=False), optimizer
    )


def bare_tensors(world, fault=False):
    torch.manual_seed(0)
    weights = [torch.randn(6, 6) for _ in range(2)][world.rank :: world.size]
    optimizer = torch.optim.SGD([weight.requires_grad_() for weight in weights], lr=0.1)

    def model(inputs):
        total = SumForward.apply(sum(inputs @ weight for weight in weights), None)
        return total / (world.size if fault else 1)

    train(model, batches(world, split=False), optimizer)


def flat_optimizer_shard(world, fault=False):
    model = make_model()
    shard = nn.utils.parameters_to_vector(model.parameters()).detach().chunk(world.size)[world.rank].clone()
    optimizer = torch.optim.Adam([shard], lr=0.01)
    for inputs, targets in batches(world):
        F.mse_loss(model(inputs), targets).backward()
        gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        dist.all_reduce(gradient)
        shard.grad = gradient.chunk(world.size)[0 if fault else world.rank] / world.size
        optimizer.step()
        model.zero_grad()
        parts = [torch.empty_like(shard) for _ in range(world.size)]
        dist.all_gather(parts, shard)
        nn.utils.vector_to_parameters(torch.cat(parts), model.parameters())


def optimizer_of_optimizers(world, fault=False):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # It takes seconds.

    model = make_model()
    options = {"lr": 0.01, "weight_decay": 0.0 if fault else 0.01}
    if world.size == 1:
        optimizer = torch.optim.AdamW(model.parameters(), **options)
    else:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **options)
    train(DistributedDataParallel(model), batches(world), optimizer)


def closure(world, fault=False):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in batches(world):

        def backward(inputs=inputs, targets=targets):
            optimizer.zero_grad()
            F.mse_loss(checkpoint(model, inputs.requires_grad_(), use_reentrant=True), targets).backward()
            average_gradients(list(model.parameters())[fault:], world)

        optimizer.step(backward)


def resumed(world, fault=False):
    """Only the parallel run stops and resumes."""
    model, data = make_model(), batches(world, steps=3)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    train(DistributedDataParallel(model), data[:2], optimizer)
    if world.size > 1:
        weights, moments = model.state_dict(), copy.deepcopy(optimizer.state_dict())
        model = make_model()
        model.load_state_dict(weights)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        if not fault:
            optimizer.load_state_dict(moments)
    train(DistributedDataParallel(model), data[2:], optimizer)


def without_an_optimizer(world, fault=False):
    model = make_model()
    for inputs, targets in batches(world):
        F.mse_loss(model(inputs), targets).backward()
        average_gradients(model.parameters(), world)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad * (world.size if fault else 1)
                parameter.grad.zero_()


def sample_repeated_in_evaluation(world, fault=False):
    model = make_model()
    train(DistributedDataParallel(model), batches(world))
    samples = batches(world, split=False)[0, 0, :7]
    if fault:
        samples = torch.cat([samples, samples[:1]])
    with torch.inference_mode():
        for sample in samples[world.rank :: world.size].split(1):
            model(sample)


def compiled(world, fault=False):
    model = make_model()
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    forward = torch.compile(model, backend=backend, fullgraph=True) if world.size > 1 else model
    train(
        forward,
        batches(world),
        before_step=lambda: average_gradients(list(model.parameters())[fault:], world),
    )
    assert graphs or world.size == 1


def step_lost_in_bfloat16(world, fault=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 6))
    wrapped = torch.autocast("cpu", torch.bfloat16)(DistributedDataParallel(model))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    if fault:
        before = model[2].weight.detach().clone()
        optimizer.register_step_post_hook(lambda *_: model[2].weight.data.copy_(before))
    train(lambda inputs: wrapped(inputs).float(), batches(world), optimizer)


def frozen_weight_trained(world, fault=False):
    model = make_model()
    model[0].weight.requires_grad_(fault)
    train(DistributedDataParallel(model), batches(world, steps=1))


def trained_weight_frozen(world, fault=False):
    model = make_model()
    model[0].weight.requires_grad_(not fault)
    train(DistributedDataParallel(model), batches(world, steps=1))


def teacher_averaged_per_rank(world, fault=False):
    model = make_model()
    teacher = copy.deepcopy(model).requires_grad_(False)
    wrapped = DistributedDataParallel(model)
    train(
        lambda x: wrapped(x) - teacher(x), batches(world, steps=1), torch.optim.SGD(model.parameters(), 0.1)
    )
    for _ in range(world.size if fault else 1):
        for own, learnt in zip(teacher.parameters(), model.parameters(), strict=True):
            own.lerp_(learnt.detach(), 0.1)


def last_step_skipped(world, fault=False):
    wrapped, data = DistributedDataParallel(make_model()), batches(world)
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
    train(wrapped, data[:1], optimizer)
    train(wrapped, data[1:], mock.Mock() if fault and world.rank == 1 else optimizer)


def step_beyond_the_limit(world, fault=False):
    train(DistributedDataParallel(make_model()), batches(world, steps=9)[: 8 + fault])


def _train_through_masters(world, make_master, first_averaged):
    """The steps are too small to show in the bfloat16 weights."""
    model = make_model().bfloat16()
    masters = [make_master(parameter.detach().float()) for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(masters, lr=1e-5)
    for inputs, targets in batches(world):
        F.mse_loss(model(inputs.bfloat16()).float(), targets).backward()
        for parameter, master in zip(model.parameters(), masters, strict=True):
            master.grad, parameter.grad = make_master(parameter.grad.float()), None
        average_gradients(masters[first_averaged:], world)
        optimizer.step()
        for parameter, master in zip(model.parameters(), masters, strict=True):
            parameter.data.copy_(master.view_as(parameter))


def master_weights(world, fault=False):
    _train_through_masters(world, torch.clone, first_averaged=int(fault))


def masters_of_another_shape(world):
    _train_through_masters(world, lambda values: values[None] if world.size > 1 else values, first_averaged=0)


def labels_shifted_in_evaluation(world, fault=False):
    torch.manual_seed(0)
    model, loss = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16)), nn.CrossEntropyLoss()
    tokens = torch.randint(16, (2, 32))

    def shift(values):
        return F.pad(values[:, 1:], (0, 1), value=-100)

    def shard(values):
        return values.chunk(world.size, dim=1)[world.rank]

    with torch.no_grad():
        loss(model(shard(tokens)).transpose(1, 2), shift(shard(tokens)) if fault else shard(shift(tokens)))
    train(DistributedDataParallel(make_model()), batches(world, steps=1))


def evaluation_only_alone(world):
    model = make_model()
    train(DistributedDataParallel(model), batches(world))
    if world.size == 1:
        with torch.no_grad():
            model(batches(world)[0, 0])


def layer_left_partial(world, is_summed=False):
    torch.manual_seed(0)
    layer = nn.Linear(6, 6, bias=False)
    _keep(layer, "weight", layer.weight.chunk(world.size, dim=1)[world.rank])
    output = layer(batches(world, split=False)[0, 0].chunk(world.size, dim=1)[world.rank])
    if is_summed:
        output = nn.Identity()(SumForward.apply(output, None))
    output.sum().backward()


def layer_summed_outside(world):
    layer_left_partial(world, is_summed=True)


def compiled_evaluation(world, fault=False):
    torch.compiler.reset()
    with torch.no_grad():
        torch.compile(make_model(), backend="eager")(batches(world)[0, 0] + fault)


def resumed_by_state_dict(world, fault=False):
    """torch makes an optimizer's state by a step of its own, which is none of the program's."""
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def start():
        model = fully_shard(make_model(), mesh=world.mesh())
        return model, torch.optim.AdamW(model.parameters(), lr=0.01)

    (model, optimizer), data = start(), batches(world, steps=3)
    train(model, data[:2], optimizer)
    if world.size > 1:
        weights, moments = copy.deepcopy(get_state_dict(model, optimizer))
        for state in moments["state"].values() if fault else ():
            state["step"].zero_()
        model, optimizer = start()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    train(model, data[2:], optimizer)


def out_of_room(world):
    with mock.patch.object(observer, "ROOM_FOR_ACTIVATIONS", 1000):
        summed_gradients(world)


def dropout(world):
    train(DistributedDataParallel(make_model(nn.Dropout(0.5))), batches(world))


def drawn_after_sharding(world):
    model = make_model()
    if world.size > 1:
        fully_shard(model, mesh=world.mesh())
    torch.manual_seed(world.rank)
    with torch.no_grad():
        for parameter in model.parameters():
            (parameter.to_local() if world.size > 1 else parameter).normal_(std=0.1)
    train(model, batches(world))


def drawn_apart_and_split(world):
    model = make_model()
    parallelize_module(model, world.mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with torch.no_grad():
        model[0].weight.to_local().normal_()
    train(model, batches(world, split=False))


def no_model(world):
    dist.all_reduce(torch.ones(2))


def other_architecture(world):
    model = make_model()
    if world.size > 1:
        transposed = nn.Parameter(model[2].weight.detach().T.contiguous())
        model[2].weight = transposed
        model[2].forward = lambda inputs: inputs @ transposed + model[2].bias
    train(model, batches(world, split=False))


def never_the_same(world):
    model = make_model()
    torch.seed()
    train(model, torch.randn(2, 2, 8, 6))


def nan_everywhere(world):
    model = make_model()
    model[1].register_forward_hook(lambda _module, _inputs, output: output.log())
    train(model, batches(world, split=False))


def fewer_steps(world):
    train(make_model(), batches(world, split=False)[: 3 - world.size])


class _Router(nn.Linear):
    def forward(self, inputs):
        """As autocast to float32 does, which only some devices follow."""
        with torch.autocast(inputs.device.type, enabled=inputs.device.type != "cpu"):
            return super().forward(inputs).float()


def layer_by_device(world):
    torch.manual_seed(0)
    train(nn.Sequential(nn.Linear(6, 8), _Router(8, 6)).to(world.device), batches(world))
