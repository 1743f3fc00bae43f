import httpx
import pytest

from tests.cli.conftest import oddhost  # noqa: F401
from tests.servers import EMPTY_SSL_CONTEXT, find_free_port, run_process, wait_until
from tests.sources.prometheus.servers import FleetHistory, PrometheusServer


@pytest.fixture(scope="session")
def fleet():
    return FleetHistory()


@pytest.fixture(scope="session")
def url(program, tmp_path_factory, fleet):
    """The URL of a Prometheus server that contains the history of `fleet`."""
    with PrometheusServer(program, tmp_path_factory.mktemp("history")) as prometheus:
        yield prometheus.load(fleet.series).start().url


@pytest.fixture
def exporter(program):
    """The address and the process of a running node_exporter."""
    address = f"127.0.0.1:{find_free_port()}"
    collectors = "cpu diskstats filefd filesystem loadavg meminfo netdev netstat pressure sockstat stat vmstat"
    flags = ["--collector.disable-defaults", *(f"--collector.{name}" for name in collectors.split())]
    with run_process([program("prometheus-node-exporter"), f"--web.listen-address={address}", *flags]) as process:
        wait_until(
            lambda: httpx.get(f"http://{address}/metrics", verify=EMPTY_SSL_CONTEXT).is_success,
            ignored_exceptions=httpx.TransportError,
        )
        yield address, process
