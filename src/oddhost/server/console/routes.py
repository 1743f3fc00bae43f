"""The routers of the console."""

from oddhost.server.console import assets, fleet, host, incidents, learning, login, plans, review, silences

ROUTERS = [module.router for module in (assets, login, fleet, incidents, host, review, learning, silences, plans)]
