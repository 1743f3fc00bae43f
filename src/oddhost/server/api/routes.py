"""The routers of the API, in the order of the OpenAPI document.

The name of a route function is part of its OpenAPI operation id, and its docstring is the operation's description.
Clients depend on the operation ids, so route functions keep their released names.
"""

from oddhost.server.api import hosts, incidents, metrics, placement, push, records, silences, verdicts

ROUTERS = [
    *(module.router for module in (records, incidents, verdicts, hosts, placement, silences, metrics, push)),
    metrics.health_router,
]
