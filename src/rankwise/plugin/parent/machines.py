"""pytest under torchrun, once on each machine: the first runs the session, and the others lend it ranks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from rankwise.plugin import internals
from rankwise.plugin.options import Options
from rankwise.plugin.rank.task import TestTask
from rankwise.plugin.variants import by_key
from rankwise.session.device_choice import choose
from rankwise.session.job import Task
from rankwise.session.machines.rendezvous import UnderTorchrun
from rankwise.support.errors import UsageError

if TYPE_CHECKING:
    from rankwise.session.drivers.pool import Pool
    from rankwise.session.machines.agent import Agent
    from rankwise.session.machines.cluster import Cluster

MakeTask = Callable[[pytest.Item, pytest.Item | None], TestTask]


def lead_or_serve(
    torchrun: UnderTorchrun, session: pytest.Session, pool: "Pool", options: Options, make_task: MakeTask
) -> "Cluster":
    """On any machine but the first, this ends the session when the first machine's has ended."""
    from rankwise.session.machines.agent import Agent
    from rankwise.session.machines.joining import join

    try:
        role = join(torchrun, 0, _describe)
        if isinstance(role, Agent):
            _serve(role, session, pool, options, make_task)
    except UsageError as error:
        raise pytest.UsageError(f"rankwise: {error}") from None
    # torchrun stops every machine when one fails, so the others hear only once the reports are written.
    session.config.add_cleanup(lambda: role.close(int(session.exitstatus)))
    return role


def _describe(task: Task) -> tuple[str, str | None]:
    assert isinstance(task, TestTask)
    return task.key, task.next_key


def _serve(
    agent: "Agent", session: pytest.Session, pool: "Pool", options: Options, make_task: MakeTask
) -> NoReturn:
    items = by_key(session.items)

    def rebuild(description: Any) -> Task:
        key, next_key = description
        if key not in items:
            raise UsageError(f"it has not collected {key}; every machine needs the same tests and options")
        return make_task(items[key], items.get(next_key))

    internals.switch_off_junit(session.config)  # It may be the very file that the first machine writes.
    goodbye = agent.serve(
        make_task=rebuild,
        find_device=lambda name, ranks: choose(name, ranks, options.settings).device,
        open_site=lambda device, ranks: pool.open_site(device, ranks, agent.address),
    )
    lost = goodbye.outcome.message if goodbye.outcome else ""
    pytest.exit(lost or f"this machine lent its ranks; the report is on {agent.leader}", goodbye.exit_status)
