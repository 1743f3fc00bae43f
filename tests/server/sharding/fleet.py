"""Synthetic hosts that hash to both of two shards."""

from tests.engine.synthetic import HostProfile, SyntheticHost

HOST_NAMES = ["web-1", "web-2", "web-3", "web-4", "db-1", "db-2"]


def create_faulty_fleet():
    """Return hosts that all have the same fault every 12 hours, each a little later than the previous host."""
    hosts = [SyntheticHost(HostProfile(seed, 120, 5, 1.0), 3, name) for seed, name in enumerate(HOST_NAMES)]
    for index, host in enumerate(hosts):
        for start in range(10, 70, 12):
            host.inject_offset("m1 m2", start + index * 0.7 + start % 5, 0.5, 15)
    return hosts
