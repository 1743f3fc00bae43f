"""A real two-node Ray cluster on loopback, with token authentication. Use it only under `network_isolation`."""

import os
import secrets
from contextlib import contextmanager
from pathlib import Path

RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_health_check_period_ms": "500",
}


@contextmanager
def start_two_node_cluster(cpus=1):
    """Yield the cluster, whose `address` is the value for `--ray`, and its worker node. Each node has `cpus` CPUs."""
    assert not Path("/proc/net/route").read_text().splitlines()[1:], "this network is not isolated"
    os.environ.update(RAY_ENVIRONMENT)
    from ray.cluster_utils import Cluster

    node_options = {"num_cpus": cpus, "object_store_memory": 100 * 2**20}
    cluster = Cluster(initialize_head=True, head_node_args={**node_options, "include_dashboard": False})
    try:
        worker_node = cluster.add_node(**node_options)
        cluster.wait_for_nodes()
        yield cluster, worker_node
    finally:
        cluster.shutdown()
