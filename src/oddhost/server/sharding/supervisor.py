"""Keep an actor running for each shard."""

import logging
import time
import uuid
from typing import Any, NamedTuple

import ray

from oddhost.server.sharding.shard import ShardActor, ShardConfig
from oddhost.server.sharding.watchdog import ShardWatchdog
from oddhost.server.store import shards
from oddhost.server.store.database import Database
from oddhost.server.store.locks import LockKey, acquire_transaction_lock

_MAX_CONCURRENT_CALLS = 32

logger = logging.getLogger(__name__)


class _RunningActor(NamedTuple):
    owner: str
    handle: Any
    exit_result: Any
    """The reference to a call that returns or fails when the actor ends."""


class ShardSupervisor:
    """Starts the shards' actors, and replaces those that end or stall.

    It runs in one API process at a time. The actors end with that process, and its successor starts new ones.

    Parameters
    ----------
    database : Database
        The shared PostgreSQL database.
    config : ShardConfig
        Sent to each actor.
    shard_count : int or None
        None gives one shard for each CPU of the cluster.
    """

    def __init__(self, database: Database, config: ShardConfig, shard_count: int | None) -> None:
        self._database = database
        self._config = config
        self._shard_count = shard_count or max(int(ray.cluster_resources().get("CPU", 1)), 1)
        self._actors: dict[int, _RunningActor] = {}
        self._watchdog = ShardWatchdog()

    def reconcile_actors(self) -> None:
        """Start an actor for each shard that has none, or whose actor has ended or stalled."""
        with self._database.open_connection() as connection:
            exit_reasons = self._watchdog.find_stalled_shards(shards.list_shards(connection), time.monotonic())
        for index, actor in self._actors.items():
            if ray.wait([actor.exit_result], timeout=0)[0]:
                exit_reasons[index] = _get_exit_reason(actor)
        if exit_reasons or not self._actors:
            self._replace_actors(exit_reasons)

    def reset_timeouts(self) -> None:
        """Give every shard its full timeout again. No shard can report during a database outage."""
        self._watchdog.reset_timeouts()

    def stop(self) -> None:
        for actor in self._actors.values():
            ray.kill(actor.handle)

    def _replace_actors(self, exit_reasons: dict[int, str]) -> None:
        """Fence and replace the actors of the shards whose indices are the keys of `exit_reasons`."""
        with self._database.begin_transaction() as connection:
            acquire_transaction_lock(connection, LockKey.SHARD_ASSIGNMENT, terminate_if_idle=True)
            # Supervisors may differ in their number of shards, so the owners must all be those of one supervisor.
            stored_owners = [shard.owner for shard in shards.list_shards(connection)]
            replace_all = stored_owners != [actor.owner for actor in self._actors.values()]
            indices = range(self._shard_count) if replace_all or not self._actors else sorted(exit_reasons)
            owners = {index: f"shard-{index}-{uuid.uuid4().hex}" for index in indices}
            shards.assign_owners(connection, owners, replace_all=replace_all)
        for index, owner in owners.items():
            if index in exit_reasons:
                logger.warning("Restarting shard %d: %s", index, exit_reasons[index])
            if index in self._actors:
                ray.kill(self._actors[index].handle)
            self._actors[index] = self._start_actor(index, owner)

    def _start_actor(self, index: int, owner: str) -> _RunningActor:
        actor_class: Any = ray.remote(ShardActor)
        # Actors reserve no CPU, so that the remaining nodes can take over those of a lost node.
        handle = actor_class.options(
            name=owner, num_cpus=0, scheduling_strategy="SPREAD", max_concurrency=_MAX_CONCURRENT_CALLS
        ).remote(self._config, owner, index, self._shard_count)
        return _RunningActor(owner, handle, handle.wait_for_exit.remote())


def _get_exit_reason(actor: _RunningActor) -> str:
    try:
        return str(ray.get(actor.exit_result))
    except ray.exceptions.RayError as error:
        return str(error).strip().splitlines()[-1].strip()
