"""Checks that ranks mean the same group by the same name."""

from collections.abc import Callable, Sequence

from rankwise.records.finding import name_ranks
from rankwise.sanitize.matching.calls import Fault, Group, Posted, contrast, fault
from rankwise.sanitize.matching.meetings import Need

HINT = "call new_group for every group on every rank in the same order, also on ranks outside the group."


class Creation:
    """The `new_group` calls that were given one name. torch names groups by counting these calls."""

    def __init__(self, make_group: Callable[[str, Sequence[int]], Group]) -> None:
        self._make_group = make_group
        self._groups: dict[tuple[tuple[int, ...], str], Group] = {}
        self._members: dict[Group, frozenset[int]] = {}
        self._calls: dict[int, Posted] = {}
        self._joined: Group | None = None

    def group(self, members: tuple[int, ...], backend: str) -> Group:
        if (members, backend) not in self._groups:
            group = self._groups[members, backend] = self._make_group("a new group", members)
            self._members[group] = frozenset(group.members)
        return self._groups[members, backend]

    def post(self, call: Posted) -> bool:
        """Whether the ranks now disagree in a way that matters. Outsiders and groups of one harm nobody."""
        self._calls[call.rank] = call
        if self._joined is None and self._joins(call):
            self._joined = call.group
            return any(self._conflicts(other) for other in self._calls.values())
        return self._conflicts(call)

    def need(self, call: Posted) -> Need:
        members = call.group.present if self._joins(call) else ()
        return Need([rank for rank in members if rank not in self._calls])

    def partners(self, call: Posted) -> Sequence[Posted]:
        return [other for other in self._calls.values() if other.group is call.group and self._joins(other)]

    def fault(self) -> Fault:
        calls = list(self._calls.values())
        backends = len({call.event.backend for call in calls}) > 1
        orders = len({frozenset(call.group.members) for call in calls}) == 1 and not backends

        def say(call: Posted) -> str:
            members = list(call.group.members) if orders else f"[{name_ranks(call.group.members)}]"
            return f"{members} with {call.event.backend}" if backends else str(members)

        message = f"the ranks create different groups at the same point: {contrast(calls, say)}"
        return fault("group-mismatch", message, HINT, calls, say)

    def _joins(self, call: Posted) -> bool:
        return len(call.group.members) > 1 and call.rank in self._members[call.group]

    def _conflicts(self, call: Posted) -> bool:
        if self._joined is None or call.group is self._joined:
            return False
        return self._joins(call) or call.rank in self._members[self._joined]
