"""Decide which senders report the same machine, and name each machine. Remote write and pulling share this.

A sender is a set of target and external labels under which node_exporter's series of one instance arrive. An instance
is a value of the host label. The first machine of an instance has that value as its host name, and a later one
`instance{label=value}`.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple, Protocol

from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.sources.prometheus.sender_labels import (
    REPLICA_LABELS,
    STANDARD_SENDER_LABELS,
    LabelPairs,
    find_varying_labels,
)

BOOT_TIME_SERIES = "node_boot_time_seconds"
BOOT_TIME_TOLERANCE_SECONDS = 2
"""The kernel derives the boot time from the clock, so it jitters by a second."""
RELOAD_INTERVAL_SECONDS = 3_600
"""How often a service calls `SenderRegistry.reload`."""

_MIN_OVERLAP_US = 15 * MICROSECONDS_PER_SECOND  # longer than a scrape may take
_MAX_RUN_GAP_US = 3_600 * MICROSECONDS_PER_SECOND
_MAX_BOOT_TIMES = 4
_MAX_SENDERS_PER_HOST = 16


class Observation(NamedTuple):
    """A sender was scraped from `first_us` to `last_us`, and reported `boot_time` (in seconds) or none."""

    instance: str
    labels: LabelPairs
    boot_time: float | None
    first_us: int
    last_us: int


class StoredSenders(NamedTuple):
    """The senders of one instance as JSON, and the number of times that they were saved."""

    version: int
    state: str


class SenderStore(Protocol):
    """Storage that several registries share. Its methods may raise UnavailableError."""

    def load_senders(self) -> Mapping[str, StoredSenders]:
        """Return the senders of all instances."""

    def save_senders(self, updates: Mapping[str, StoredSenders]) -> Mapping[str, StoredSenders]:
        """Save each update whose version follows the stored one, and return the stored senders of the others."""


@dataclass(eq=False, slots=True)
class _Sender:
    """The field names are the stored keys. A run is a sequence of scrapes with one boot time."""

    host: str
    boot_time: float | None
    run_boot_times: list[float]
    """The first boot time of each recent run, oldest first."""
    run_start_us: int
    last_us: int

    def has_boot_time(self, boot_time: float) -> bool:
        known_times = (*self.run_boot_times, self.boot_time)
        return any(known is not None and abs(known - boot_time) <= BOOT_TIME_TOLERANCE_SECONDS for known in known_times)


class SenderRegistry:
    """The host name of each sender. A name changes only if two senders of one host prove to be different machines.

    Parameters
    ----------
    store : SenderStore, optional
        Keeps the names across restarts, and equal between processes.
    known_hosts : iterable of str
        Names from an earlier run without a store. A sender whose labels match one of them gets that name.
    """

    def __init__(self, store: SenderStore | None = None, known_hosts: Iterable[str] = ()) -> None:
        self._store = store
        self._senders: dict[str, dict[LabelPairs, _Sender]] = {}
        self._versions: dict[str, int] = {}
        self._unsaved_instances: set[str] = set()
        self._known_hosts: dict[str, list[str]] = {}
        for host in sorted(known_hosts):
            self._known_hosts.setdefault(get_instance(host), []).append(host)
        self.reload()

    def reload(self) -> None:
        """Adopt the stored senders, and forget those that the store has deleted."""
        if self._store:
            stored = self._store.load_senders()
            for instance in self._senders.keys() - stored.keys() - self._unsaved_instances:
                del self._senders[instance], self._versions[instance]
            self._adopt_stored_senders(stored)

    def get_host(self, instance: str, labels: LabelPairs) -> str | None:
        """Return a sender's host name, or None if it has none yet."""
        sender = self._senders.get(instance, {}).get(labels)
        return sender.host if sender else None

    def list_senders(self, instance: str) -> Collection[LabelPairs]:
        """Return the labels of the senders of `instance` that have a host name."""
        return self._senders.get(instance, {}).keys()

    def find_known_host(self, instance: str, labels: LabelPairs) -> str | None:
        """Return the name of the form `instance{label=value}` in `known_hosts` that matches a sender."""
        return next((host for host in self._known_hosts.get(instance, ()) if _matches(host, instance, labels)), None)

    def add_observations(self, observations: Collection[Observation], *, is_final: bool = True) -> None:
        """Update the senders in the given order, name the new ones, and save the changes.

        Unless `is_final`, a new sender stays unnamed while later scrapes could show which machine it reports.
        """
        while True:
            for observation in observations:
                self._add_observation(observation, is_final)
            if self._save_changes():
                return

    def _add_observation(self, observation: Observation, is_final: bool) -> None:
        instance, labels, boot_time, first_us, last_us = observation
        senders = self._senders.get(instance, {})
        if (sender := senders.get(labels)) is None:
            sender = _Sender("", boot_time, [] if boot_time is None else [boot_time], first_us, last_us)
            if not self._assign_host(instance, labels, sender, is_final):
                return
            senders = self._senders[instance]
        elif last_us > sender.last_us:
            if first_us - sender.last_us > _MAX_RUN_GAP_US:
                sender.run_start_us = first_us
            if boot_time is not None:
                if (
                    not sender.run_boot_times
                    or abs(boot_time - sender.run_boot_times[-1]) > BOOT_TIME_TOLERANCE_SECONDS
                ):
                    sender.run_boot_times = [*sender.run_boot_times, boot_time][-_MAX_BOOT_TIMES:]
                    sender.run_start_us = max(first_us, sender.last_us)
                    self._unsaved_instances.add(instance)
                sender.boot_time = boot_time
            sender.last_us = last_us
        if len(senders) > 1:
            self._separate_machines(instance, labels, sender)

    def _separate_machines(self, instance: str, labels: LabelPairs, sender: _Sender) -> None:
        """If `sender` conflicts with another sender of its host, rename the one that was registered later."""
        senders, is_earlier = self._senders[instance], True
        for other_labels, other in senders.items():
            if other is sender:
                is_earlier = False
            elif other.host == sender.host and _are_distinct_machines(labels, sender, other_labels, other):
                later_labels = labels if is_earlier else other_labels
                self._assign_host(instance, later_labels, senders.pop(later_labels), is_final=True)
                return

    def _assign_host(self, instance: str, labels: LabelPairs, sender: _Sender, is_final: bool) -> bool:
        """Register a sender under a host name other than its current one. Return False if that must wait."""
        senders = self._senders.get(instance, {})
        candidates = {other_labels: other for other_labels, other in senders.items() if other.host != sender.host}
        host = _find_replica_host(labels, sender, candidates)
        if not host and not sender.host:
            host = self.find_known_host(instance, labels)
            if not host and all(other.host != instance for other in senders.values()):
                host = instance
            if not host:
                host = _find_predecessor_host(instance, labels, sender, senders)
                may_lack_boot_time = sender.boot_time is None and any(
                    other.boot_time is not None for other in senders.values()
                )
                if not is_final and (host or may_lack_boot_time):
                    return False
        sender.host = host or _create_host_name(instance, labels, senders)
        host_labels = [other_labels for other_labels, other in senders.items() if other.host == sender.host]
        if len(host_labels) >= _MAX_SENDERS_PER_HOST:
            del senders[min(host_labels, key=lambda other_labels: senders[other_labels].last_us)]
        self._senders.setdefault(instance, senders)[labels] = sender
        self._versions.setdefault(instance, 0)
        self._unsaved_instances.add(instance)
        return True

    def _save_changes(self) -> bool:
        """Return False if another process changed an instance first. Its senders then replace these."""
        if not (self._store and self._unsaved_instances):
            return True
        updates = {
            instance: StoredSenders(self._versions[instance] + 1, _encode_senders(self._senders[instance]))
            for instance in sorted(self._unsaved_instances)
        }
        conflicts = self._store.save_senders(updates)
        self._unsaved_instances.clear()
        self._versions |= {
            instance: update.version for instance, update in updates.items() if instance not in conflicts
        }
        self._adopt_stored_senders(conflicts)
        return not conflicts

    def _adopt_stored_senders(self, stored: Mapping[str, StoredSenders]) -> None:
        for instance, (version, state) in stored.items():
            if version != self._versions.get(instance):
                self._versions[instance] = version
                self._senders[instance] = {
                    tuple(fields.pop("labels").items()): _Sender(**fields) for fields in json.loads(state)
                }


def get_instance(host: str) -> str:
    """Return a host name without its `{label=value}`."""
    return host.partition("{")[0] if host.endswith("}") else host


def _encode_senders(senders: Mapping[LabelPairs, _Sender]) -> str:
    return json.dumps([{"labels": dict(labels), **asdict(sender)} for labels, sender in senders.items()])


def _differ_in_standard_labels_only(first: LabelPairs, second: LabelPairs) -> bool:
    return find_varying_labels((first, second)) <= STANDARD_SENDER_LABELS


def _are_distinct_machines(labels: LabelPairs, sender: _Sender, other_labels: LabelPairs, other: _Sender) -> bool:
    """Return whether two senders reported different machines at the same time, which a reboot cannot explain."""
    if min(sender.last_us, other.last_us) - max(sender.run_start_us, other.run_start_us) <= _MIN_OVERLAP_US:
        return False
    if sender.run_boot_times and other.run_boot_times:
        # Each run tolerates jitter around its own first value.
        return abs(sender.run_boot_times[-1] - other.run_boot_times[-1]) > 3 * BOOT_TIME_TOLERANCE_SECONDS
    return not _differ_in_standard_labels_only(labels, other_labels)


def _find_replica_host(labels: LabelPairs, sender: _Sender, senders: Mapping[LabelPairs, _Sender]) -> str | None:
    """Return the host of a sender that reports the same machine. Without boot times, only the labels can tell."""
    for other_labels, other in senders.items():
        if sender.boot_time is None or other.boot_time is None:
            if _differ_in_standard_labels_only(labels, other_labels):
                return other.host
        elif other.has_boot_time(sender.boot_time) and not _are_distinct_machines(labels, sender, other_labels, other):
            return other.host
    return None


def _find_predecessor_host(
    instance: str, labels: LabelPairs, sender: _Sender, senders: Mapping[LabelPairs, _Sender]
) -> str | None:
    """Return the host that a new sender continues: one whose senders all stopped before the new one's boot."""
    host = next((other.host for other in senders.values() if _matches(other.host, instance, labels)), instance)
    start_us = sender.run_start_us if sender.boot_time is None else sender.boot_time * MICROSECONDS_PER_SECOND
    return host if all(other.last_us < start_us for other in senders.values() if other.host == host) else None


def _matches(host: str, instance: str, labels: LabelPairs) -> bool:
    """Return whether `host` is `instance{label=value,...}` with values that a sender has."""
    qualifier, values = host[len(instance) + 1 : -1], dict(labels)
    return bool(qualifier) and any(
        all(values.get(name, "") == value for name, _, value in (pair.partition("=") for pair in pairs))
        for pairs in ([qualifier], qualifier.split(","))  # a value may contain commas
    )


def _create_host_name(instance: str, labels: LabelPairs, senders: Mapping[LabelPairs, _Sender]) -> str:
    used_names = {other.host for other in senders.values()}
    return next(name for name in _generate_host_names(instance, labels, senders) if name not in used_names)


def _generate_host_names(instance: str, labels: LabelPairs, senders: Mapping[LabelPairs, _Sender]) -> Iterator[str]:
    """Yield names for a new machine, best first. A label that tells replicas apart would describe it badly."""
    values, varying_labels = dict(labels), find_varying_labels((labels, *senders))
    labels_by_host: dict[str, list[LabelPairs]] = {}
    for other_labels, other in senders.items():
        labels_by_host.setdefault(other.host, []).append(other_labels)
    replica_labels = REPLICA_LABELS.union(*map(find_varying_labels, labels_by_host.values()))
    ranked_labels = sorted(
        varying_labels, key=lambda name: (name in replica_labels or "replica" in name, name not in values, name)
    )
    pairs = {name: f"{name}={values.get(name, '')}" for name in ranked_labels}
    for name in ranked_labels:
        if all(dict(other_labels).get(name) != values.get(name) for other_labels in senders):
            yield f"{instance}{{{pairs[name]}}}"
    qualified_name = f"{instance}{{{','.join(sorted(pairs.values()))}}}"
    yield qualified_name
    yield from (f"{qualified_name[:-1]},#={number}}}" for number in range(2, len(senders) + 2))
