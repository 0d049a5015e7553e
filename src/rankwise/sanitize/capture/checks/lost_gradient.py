"""Notices parameters that reach the loss only through a collective, which autograd does not follow."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from rankwise.records import comm
from rankwise.records.finding import Finding, Severity
from rankwise.sanitize.capture.calls import Call, show
from rankwise.sanitize.capture.checks.digests import VALUE_SAMPLE, Digests
from rankwise.sanitize.capture.outlet import Outlet
from rankwise.support.frames import Route, calling_route, raising_route

_CODE = "lost-gradient"
_MOST_LEAVES = 4
_MOST_NODES = 512
_HINT = (
    "autograd does not follow this call. Use a differentiable collective, or put the local tensor back "
    "among the results. If the cut is meant, send tensor.detach()."
)


@dataclass(slots=True, eq=False)
class _Suspect:
    call: Call
    described: str
    leaves: set[int]
    hooks: list[RemovableHandle] = field(default_factory=list)
    trained_at: Route | None = None
    backward_ran: bool = False


class LostGradients:
    """Logging a loss with its graph is harmless, so only a gradient that never comes is reported."""

    def __init__(self, outlet: Outlet, digests: Digests) -> None:
        self._outlet = outlet
        self._digests = digests
        self.suspects: list[_Suspect] = []
        self._hooks: list[RemovableHandle] = []
        self._optimized: set[int] = set()
        self._optimizers: set[int] = set()

    def check(self, call: Call, reads: Sequence[torch.Tensor]) -> None:
        for tensor in reads:
            if tensor.grad_fn is not None:
                call.site.done.add(_CODE)
                if call.site.direct and self._outlet.reporter.wants(_CODE):
                    self._follow(call, tensor)
                return

    def _follow(self, call: Call, tensor: torch.Tensor) -> None:
        if call.op == "all_reduce" and tensor.numel() > 1 and torch.is_grad_enabled():
            self._compare_gradients(call, tensor)
        leaves = list(_nearest_leaves(tensor))
        if not leaves or any(leaf.grad is not None for leaf in leaves):
            return
        suspect = _Suspect(call, show(tensor), set(map(id, leaves)))
        self.suspects.append(suspect)
        reached = unserializable_hook(lambda _: self._clear(suspect))
        suspect.hooks += [leaf.register_hook(reached) for leaf in leaves]

    def backward_ran(self) -> None:
        for suspect in self.suspects:
            if not suspect.backward_ran:
                suspect.backward_ran, suspect.trained_at = True, calling_route()

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) not in self._optimizers:
            self._optimizers.add(id(optimizer))
            self._optimized.update(id(p) for group in optimizer.param_groups for p in group["params"])
        for suspect in self.suspects:
            if suspect.trained_at is None and not suspect.leaves.isdisjoint(self._optimized):
                suspect.trained_at = calling_route()

    def explain(self, error: BaseException) -> Finding | None:
        no_graph = isinstance(error, RuntimeError) and "does not require grad and does not have" in str(error)
        if not no_graph or not self.suspects or not self._outlet.reporter.wants(_CODE):
            return None
        return self._finding(self.suspects[-1], raising_route(error), "error")

    def finish(self) -> None:
        for suspect in self.suspects:
            # A teacher model that no optimizer holds is not meant to learn.
            meant_to_learn = not self._optimized or not suspect.leaves.isdisjoint(self._optimized)
            if suspect.trained_at is not None and meant_to_learn:
                self._outlet.report(self._finding(suspect, suspect.trained_at, "warning"))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for suspect in list(self.suspects):
            self._clear(suspect)

    def _compare_gradients(self, call: Call, tensor: torch.Tensor) -> None:
        """Backward passes an in-place all_reduce by, which is right only if all ranks bring one gradient."""
        group, route = call.group, call.route
        if group is None or route is None or not group.shared:
            return

        def publish(gradient: torch.Tensor) -> None:
            hook.remove()
            with self._outlet.guard():
                event = comm.Replicas(group.key, "gradient", str(route), 0, {}, (route,))
                self._digests.sample(event, [(call.name, gradient)], VALUE_SAMPLE)

        self._hooks.append(hook := tensor.register_hook(unserializable_hook(publish)))

    def _clear(self, suspect: _Suspect) -> None:
        self.suspects = [other for other in self.suspects if other is not suspect]
        for hook in suspect.hooks:
            hook.remove()

    def _finding(self, suspect: _Suspect, route: Route | None, severity: Severity) -> Finding:
        message = f"the parameters behind a tensor that went through {suspect.call.name} never got a gradient"
        places = [(suspect.call.route, f"{suspect.described} requires grad"), (route, "does not reach them")]
        return self._outlet.finding(_CODE, message, _HINT, places, severity)


def _nearest_leaves(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    queue, found = deque([tensor.grad_fn]), 0
    seen: set[object] = set()
    while queue and found < _MOST_LEAVES and len(seen) < _MOST_NODES:
        node = queue.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        if (leaf := getattr(node, "variable", None)) is not None and leaf.requires_grad:
            found += 1
            yield leaf
        queue.extend(following for following, _ in node.next_functions)
