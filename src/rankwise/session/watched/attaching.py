"""Sets a process up for watching, just after it has imported torch."""

import contextlib
import multiprocessing.util
import os
from pathlib import Path

from rankwise._torch.comm import stores, worlds
from rankwise.instruments.host import crash_finding
from rankwise.instruments.scope import Scope
from rankwise.launch import WATCH_VARIABLE
from rankwise.launch.process import stacks
from rankwise.records.ignoring import ignore
from rankwise.session.device_choice import install
from rankwise.session.terms import Terms, read_terms
from rankwise.session.watched import boot, endings
from rankwise.session.watched.line import own_line
from rankwise.session.watched.presence import Presence

_for_life = contextlib.ExitStack()


def attach(folder: str) -> None:
    terms = read_terms(Path(folder))
    if terms is None:
        return
    presence = Presence(Path(folder), terms.scope, terms.store_port)
    _dump_stacks(presence)
    try:
        _set_up(presence, terms)
    except Exception as error:
        # The program would run on without its device, and could pass for that very reason.
        presence.line.report(crash_finding("start-up", error))
        raise


def watch_from_now_on(presence: Presence) -> None:
    """Follow this process, and its forks, into each world that they make and to their ends."""

    def join(world: worlds.NewWorld) -> None:
        if presence.is_inherited:
            _dump_stacks(presence)
        presence.join(world)

    endings.follow(presence)
    worlds.listen(join)


def move_out(scope: Scope, world: worlds.NewWorld, *, is_fork: bool) -> Presence | None:
    """For a rank of ours, or its fork, that joins a world which is not its job's."""
    folder = os.environ.get(WATCH_VARIABLE)
    terms = read_terms(Path(folder)) if folder else None
    if not folder or terms is None:
        return None
    presence = Presence(Path(folder), scope, terms.store_port)
    if is_fork:
        _dump_stacks(presence)
    presence.start()
    watch_from_now_on(presence)
    presence.join(world)
    return presence


def watch_forks(folder: Path, scope: Scope) -> None:
    """For a process that is not watched itself. A worker that it forks is watched once it joins a world."""

    def listen(_: object) -> None:
        # A rank is a fork of this process too, and its workers have another overseer.
        if os.environ.get(WATCH_VARIABLE) == str(folder):
            worlds.listen(join)

    def join(world: worlds.NewWorld) -> None:
        move_out(scope, world, is_fork=True)

    if own_line() is None:
        endings.follow(None)
        multiprocessing.util.register_after_fork(_for_life, listen)


def _set_up(presence: Presence, terms: Terms) -> None:
    _for_life.enter_context(terms.scope.in_force())
    _for_life.enter_context(ignore(*filter(None, os.environ.get(boot.IGNORE_VARIABLE, "").split(","))))
    local_size = os.environ.get("LOCAL_WORLD_SIZE", "")
    install(terms.scope.device, max(terms.scope.size, int(local_size) if local_size.isdecimal() else 0))
    if terms.scope.device.is_virtual:
        from rankwise.virtual import state

        state.real_gpus = terms.real_gpus
    if terms.run_id == os.environ.get("TORCHELASTIC_RUN_ID"):
        stores.limit_agent_store_to(terms.store_port)
    boot.reach_descendants()
    presence.start()
    watch_from_now_on(presence)


def _dump_stacks(presence: Presence) -> None:
    stacks.dump_to(presence.line.for_stacks, before_death=presence.leave)
