"""Attribute the series of one page of query results to senders and hosts. Times are whole seconds since 1970."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import polars as pl

from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.sources.prometheus.sender_labels import LabelPairs, SenderMatcher, find_varying_labels, get_node_sender
from oddhost.sources.prometheus.senders import BOOT_TIME_TOLERANCE_SECONDS, Observation, SenderRegistry

SenderKey = tuple[str, LabelPairs]
"""An instance, and the labels of one of its senders."""


class PageSenders:
    """The node_exporter senders of a page, by index.

    Attributes
    ----------
    keys : list of SenderKey
        The instance and labels of each sender.
    hosts : list of str or None
        After `assign_hosts`, the host of each sender. None marks a new one that the page has no scrape of.
    grouping_labels : list of str
        After `assign_hosts`, the labels that a query must preserve to keep the senders of each instance apart.
    """

    def __init__(self, registry: SenderRegistry, host_label: str) -> None:
        self._registry = registry
        self._host_label = host_label
        self.keys: list[SenderKey] = []
        self.hosts: list[str | None] = []
        self.grouping_labels: list[str] = []
        self._indices: dict[str, dict[LabelPairs, int]] = defaultdict(dict)
        self._index_by_group: dict[tuple[str | None, ...], int] = {}
        self._matchers: dict[str, SenderMatcher] = {}

    def add_sender(self, instance: str, labels: Mapping[str, str]) -> int:
        """Return the index of the sender of a series that has all of its labels."""
        sender = get_node_sender(labels, self._host_label)
        index = self._indices[instance].setdefault(sender, len(self.keys))
        if index == len(self.keys):
            self.keys.append((instance, sender))
        return index

    def assign_hosts(
        self, scrapes: pl.DataFrame, fetch_first_times: Callable[[Collection[str]], Mapping[SenderKey, float]]
    ) -> None:
        """Name the senders, given the `time`, `sender` and `boot_time` of each step with a scrape.

        If new machines compete for the name of their instance, `fetch_first_times` tells which was scraped first.
        """
        boot_change = pl.col("boot_time").diff().abs() > BOOT_TIME_TOLERANCE_SECONDS
        runs = (
            scrapes.sort("sender", "time")
            .with_columns(run=boot_change.fill_null(False).cum_sum())
            .group_by("sender", "run")
            .agg(pl.col("boot_time").drop_nulls().last(), first=pl.col("time").min(), last=pl.col("time").max())
        )
        observations = [
            Observation(instance, labels, boot_time, first * MICROSECONDS_PER_SECOND, last * MICROSECONDS_PER_SECOND)
            for index, _, boot_time, first, last in runs.iter_rows()
            for instance, labels in [self.keys[index]]
        ]
        first_times = fetch_first_times(self._find_contested_instances(observations))

        def get_order(observation: Observation) -> tuple[object, ...]:
            key = observation.instance, observation.labels
            is_new = not (self._registry.get_host(*key) or self._registry.find_known_host(*key))
            return observation.first_us, is_new, first_times.get(key, float("inf")), key

        self._registry.add_observations(sorted(observations, key=get_order))
        self.hosts = [self._registry.get_host(*key) for key in self.keys]
        self.grouping_labels = sorted(frozenset[str]().union(*map(find_varying_labels, self._indices.values())))
        self._index_by_group = {
            self._get_group(instance, dict(labels)): index for index, (instance, labels) in enumerate(self.keys)
        }

    def find_sender(self, instance: str, labels: Mapping[str, str]) -> int | None:
        """Return the index of the sender of a series that is grouped by `grouping_labels`."""
        indices = self._indices.get(instance, {})
        if len(indices) == 1:
            return next(iter(indices.values()))
        return self._index_by_group.get(self._get_group(instance, labels))

    def match_series(self, instance: str, labels: Mapping[str, str]) -> tuple[str | None, frozenset[str]]:
        """Return the host of any series, and the labels that select it. The host is None if the series fits several."""
        if instance not in self._matchers:
            self._matchers[instance] = SenderMatcher(self._registry.list_senders(instance))
        senders, selecting_labels = self._matchers[instance].match_series(labels)
        current_senders = [sender for sender in senders if sender in self._indices.get(instance, ())]
        hosts = {self._registry.get_host(instance, sender) for sender in current_senders or senders} or {instance}
        return hosts.pop() if len(hosts) == 1 else None, selecting_labels

    def _get_group(self, instance: str, labels: Mapping[str, str]) -> tuple[str | None, ...]:
        return instance, *map(labels.get, self.grouping_labels)

    def _find_contested_instances(self, observations: Collection[Observation]) -> set[str]:
        """Return the unnamed instances that have senders with different boot times, or with none."""
        boot_times: dict[str, list[float | None]] = defaultdict(list)
        for observation in observations:
            if len(self._indices[observation.instance]) > 1 and not self._registry.list_senders(observation.instance):
                boot_times[observation.instance].append(observation.boot_time)
        return {instance for instance, times in boot_times.items() if None in times or len(set(times)) > 1}
