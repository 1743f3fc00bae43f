"""The components of a running server, and the FastAPI dependency that gives them to a route."""

from dataclasses import dataclass, field
from datetime import tzinfo
from typing import Annotated

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool

from oddhost.core.time import get_timezone
from oddhost.knowledge import Knowledge
from oddhost.server.config import ServerConfig
from oddhost.server.detection.drop_journal import DropLog
from oddhost.server.detection.service import DetectionService
from oddhost.server.ingest.prometheus_poller import PrometheusPoller
from oddhost.server.notify.notifier import Notifier
from oddhost.server.placement_controller.controller import PlacementController
from oddhost.server.store.database import Database
from oddhost.server.store.write_health import WriteHealth


@dataclass(frozen=True)
class ServerContext:
    """The components of a running server.

    Attributes
    ----------
    config : ServerConfig
        The settings.
    service : DetectionService
        The detection service, local or sharded.
    first_token : str
        The secret of the operator token that is configured, or generated at the first start.
    notifier : Notifier
        The sender of notifications.
    poller : PrometheusPoller or None
        The Prometheus poller, if `prometheus.url` is set.
    placement_controller : PlacementController or None
        The placement controller, if `placement.inventory` or `placement.uris` is set.
    last_scrape_us : dict of str to int
        The wall time of the last authenticated request for `/metrics`, by the hash of its token.
    refusal_log : DropLog
        The rate-limited log of the values in refused requests.
    write_health : WriteHealth
        Whether the database accepts this process's writes.
    """

    config: ServerConfig
    service: DetectionService
    first_token: str
    notifier: Notifier
    poller: PrometheusPoller | None = None
    placement_controller: PlacementController | None = None
    last_scrape_us: dict[str, int] = field(default_factory=dict)
    refusal_log: DropLog = field(default_factory=DropLog)
    write_health: WriteHealth = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "write_health", WriteHealth(self.database))

    async def check_health_async(self) -> bool:
        """Run `check_health`, in the thread pool only if it may block, so that a busy pool cannot delay the answer."""
        return await run_in_threadpool(self.check_health) if self.write_health.is_failing else self.service.is_healthy

    def check_health(self) -> bool:
        """Return whether records are being accepted and evaluated. After a failed write, this may block on a probe."""
        return self.service.is_healthy and self.write_health.check_writable()

    @property
    def database(self) -> Database:
        """The service's database."""
        return self.service.database

    @property
    def knowledge(self) -> Knowledge:
        """The metric metadata that the engine uses."""
        return self.service.options.engine.knowledge

    @property
    def timezone(self) -> tzinfo:
        """The time zone in which the console shows times."""
        return get_timezone(self.config.timezone)


async def _get_server(request: Request) -> ServerContext:
    server: ServerContext = request.app.state.server
    return server


ServerDependency = Annotated[ServerContext, Depends(_get_server)]
