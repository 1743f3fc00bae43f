"""Prometheus: the query API, remote write, and the mapping of node_exporter series to host metrics."""
