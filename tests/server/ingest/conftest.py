from tests.cli.conftest import oddhost  # noqa: F401
from tests.sources.prometheus.conftest import exporter, fleet, url  # noqa: F401
