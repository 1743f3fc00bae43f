"""Create the components of a server, start them in order and stop them in reverse order."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from filelock import FileLock, Timeout

from oddhost.core.credentials import read_secret_file
from oddhost.core.errors import OddhostError
from oddhost.core.ray_cluster import connect_to_ray
from oddhost.server.api.push import OTLP_ADAPTER_NAME, REMOTE_WRITE_ADAPTER_NAME
from oddhost.server.config import ServerConfig
from oddhost.server.context import ServerContext
from oddhost.server.detection.local_service import LocalDetectionService
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.detection.retention import LayoutCleaner
from oddhost.server.detection.service import DetectionService, get_wall_time_us
from oddhost.server.ingest import json_adapter
from oddhost.server.ingest.adapters import IngestAdapter
from oddhost.server.ingest.drops import DropCounter
from oddhost.server.ingest.otlp_adapter import OtlpAdapter
from oddhost.server.ingest.prometheus_poller import PrometheusPoller
from oddhost.server.ingest.sender_router import SenderRouter
from oddhost.server.ingest.series_adapter import SeriesAdapter
from oddhost.server.notify.messages import MessageBuilder
from oddhost.server.notify.notifier import Notifier
from oddhost.server.placement_controller.controller import PlacementController
from oddhost.server.store import shards
from oddhost.server.store.database import Database
from oddhost.server.store.senders import DatabaseSenderStore
from oddhost.server.store.tokens import generate_secret
from oddhost.sources.prometheus.remote_write import RemoteWriteDecoder
from oddhost.sources.prometheus.senders import SenderRegistry
from oddhost.sources.timestamps import parse_duration


@contextmanager
def open_database(config: ServerConfig) -> Iterator[Database]:
    """Create the data directory if necessary, and yield the database, migrated to the current schema."""
    config.data.mkdir(mode=0o700, parents=True, exist_ok=True)
    database = Database(config.database_url)
    try:
        database.migrate()
        yield database
    finally:
        database.close()


@contextmanager
def lock_exclusively(config: ServerConfig, database: Database) -> Iterator[None]:
    """Lock the data directory and the database. Raise OddhostError if another server uses either."""
    try:
        directory_lock = FileLock(config.data / "lock").acquire(blocking=False)
    except Timeout:
        raise OddhostError(f"another oddhost is serving from {config.data}") from None
    with directory_lock, database.hold_server_lock():
        yield


def load_or_create_first_token(config: ServerConfig) -> str:
    """Return the `token` setting, or else the secret in the data directory, which is generated if absent."""
    if config.token:
        return config.token.get_secret_value().strip()
    path = config.data / "token"
    if path.exists() and (secret := read_secret_file(path)):
        return secret
    secret = generate_secret()
    with open(path, "w", encoding="utf-8", opener=partial(os.open, mode=0o600)) as file:
        file.write(f"{secret}\n")
    return secret


@contextmanager
def run_server_components(config: ServerConfig) -> Iterator[ServerContext]:
    """Start every component except the HTTP server, and stop them on exit."""
    with ExitStack() as stack:
        database = stack.enter_context(open_database(config))
        start_components = _start_sharded_components if config.ray else _start_local_components
        yield start_components(config, database, stack)


def _start_local_components(config: ServerConfig, database: Database, stack: ExitStack) -> ServerContext:
    if config.shards:
        raise OddhostError("setting shards: it needs `ray` too")
    options, drop_counts = config.build_service_options(), DropCounter()
    stack.enter_context(lock_exclusively(config, database))
    with database.begin_transaction() as connection:
        shards.assign_owners(connection, {}, replace_all=True)  # Fences any actor left from a sharded run.
    adapters = _create_adapters(config, options, drop_counts, database)
    service = LocalDetectionService(database, options, adapters, drop_counts)
    server = _create_context(config, service, stack)
    server.notifier.start()  # Starts first, so that firing alerts do not expire while the service replays its inbox.
    service.start()
    _start_background_tasks(server, stack)
    return server


def _start_sharded_components(config: ServerConfig, database: Database, stack: ExitStack) -> ServerContext:
    """Start a sharded service. Only the process that is elected supervisor notifies, polls and migrates VMs."""
    if database.is_sqlite:
        raise OddhostError("--ray needs PostgreSQL: give --database postgresql://user@host/name")
    options = config.build_service_options()
    stack.enter_context(database.hold_server_lock(is_shared=True))
    stack.enter_context(connect_to_ray(str(config.ray)))
    # These modules import Ray, which is optional.
    from oddhost.server.sharding.service import ShardedDetectionService
    from oddhost.server.sharding.shard import ShardConfig

    shard_config = ShardConfig(config.database_url, options, partial(_create_shard_adapters, config, options))
    service = ShardedDetectionService(database, shard_config, config.shards)
    server = _create_context(config, service, stack)
    supervisor_stack = stack.enter_context(ExitStack())

    def start_supervisor_tasks() -> None:
        server.notifier.start()
        _start_background_tasks(server, supervisor_stack)

    service.on_elected = start_supervisor_tasks
    service.start()
    return server


def _load_sender_registry(database: Database) -> SenderRegistry:
    """Load a registry for the use of one thread."""
    return SenderRegistry(DatabaseSenderStore(database, get_wall_time_us))


def _create_shard_adapters(
    config: ServerConfig, options: ServiceOptions, drop_counts: DropCounter
) -> dict[str, IngestAdapter]:
    """Create the adapters in a shard's process, with a connection pool that lasts as long as that."""
    return _create_adapters(config, options, drop_counts, Database(config.database_url))


def _create_adapters(
    config: ServerConfig, options: ServiceOptions, drop_counts: DropCounter, database: Database
) -> dict[str, IngestAdapter]:
    """Create an ingest adapter for each HTTP protocol, by the name under which the inbox stores its requests."""
    remote_write = RemoteWriteDecoder(config.host_label, config.push.keep, config.max_body_bytes)
    router = SenderRouter(_load_sender_registry(database), options.grace, drop_counts)
    return {
        REMOTE_WRITE_ADAPTER_NAME: SeriesAdapter(
            remote_write.decode, options, config.push.max_series, drop_counts, router=router
        ),
        OTLP_ADAPTER_NAME: OtlpAdapter(options, config.push.max_series, drop_counts),
        json_adapter.ADAPTER_NAME: json_adapter.JsonAdapter(),
    }


def _create_context(config: ServerConfig, service: DetectionService, stack: ExitStack) -> ServerContext:
    """Create the components around `service` without starting any."""
    stack.callback(service.stop)
    message_builder = MessageBuilder(config.url, service.options.engine.knowledge)
    notifier = Notifier(service.database, config.notify, message_builder, service.clock, config.placement.webhook)
    stack.callback(notifier.stop)
    poller = controller = None
    if config.prometheus.url:
        backfill = parse_duration("prometheus.backfill", config.prometheus.backfill)
        pull_options = config.prometheus.build_pull_options(config.host_label)
        poller = PrometheusPoller(
            service, config.prometheus.url, pull_options, backfill, _load_sender_registry(service.database)
        )
    if config.placement.inventory or config.placement.uris:
        controller = PlacementController(
            service.database,
            config.placement,
            service.clock,
            notifier.enqueue_plan_message,
            service.label_incident,
            service.options,
        )
    return ServerContext(config, service, load_or_create_first_token(config), notifier, poller, controller)


def _start_background_tasks(server: ServerContext, stack: ExitStack) -> None:
    for task in (server.poller, server.placement_controller, LayoutCleaner(server.database)):
        if task:
            task.start()
            stack.callback(task.stop)
