"""Tell the labels that identify a sender from those that identify one of its series."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import NamedTuple

LabelPairs = tuple[tuple[str, str], ...]
"""Label names and their values, sorted by name."""

REPLICA_LABELS = frozenset({"prometheus", "prometheus_replica", "replica", "__replica__"})
STANDARD_SENDER_LABELS = REPLICA_LABELS | {"job", "instance"}
"""The labels that identify a sender on any series."""
NODE_SERIES_LABELS = frozenset({"cpu", "mode", "device", "device_error", "fstype", "mountpoint"})
"""The labels that node_exporter itself gives to the series of the preset."""


class SenderMatch(NamedTuple):
    """The node_exporter senders that a series agrees with best, and its labels that select them."""

    senders: list[LabelPairs]
    selecting_labels: frozenset[str]


class SenderMatcher:
    """Attributes other series of an instance, whose own labels are unknown, to its node_exporter senders."""

    def __init__(self, senders: Collection[LabelPairs]) -> None:
        self._values_by_sender = {sender: dict(sender) for sender in sorted(senders, key=len, reverse=True)}
        self._varying_labels = find_varying_labels(senders)

    def find_target(self, labels: Mapping[str, str]) -> LabelPairs | None:
        """Return the sender whose labels a series has, with no further standard sender label; or None."""
        standard_labels = labels.keys() & STANDARD_SENDER_LABELS
        for sender, values in self._values_by_sender.items():
            if values.items() <= labels.items() and standard_labels <= values.keys():
                return sender
        return None

    def match_series(self, labels: Mapping[str, str]) -> SenderMatch:
        """Compare a series with the senders, on the labels in which those differ from each other."""
        best_senders: list[LabelPairs] = []
        best_labels = frozenset[str]()
        for sender, values in self._values_by_sender.items():
            equal_labels = frozenset(name for name in self._varying_labels if values.get(name) == labels.get(name))
            if len(equal_labels) > len(best_labels):
                best_senders, best_labels = [], equal_labels
            if len(equal_labels) == len(best_labels):
                best_senders.append(sender)
        return SenderMatch(best_senders, best_labels)


def get_node_sender(labels: Mapping[str, str], host_label: str) -> LabelPairs:
    """Return the labels of a series of the preset that identify its sender."""
    return tuple(
        sorted(
            (name, value)
            for name, value in labels.items()
            if value and name not in NODE_SERIES_LABELS and name not in ("__name__", host_label)
        )
    )


def flatten_labels(labels: LabelPairs) -> tuple[str, ...]:
    """Return label pairs in the form of `MappedSeries.sender`: names and values alternate."""
    return tuple(chain.from_iterable(labels))


def unflatten_labels(sender: tuple[str, ...]) -> LabelPairs:
    """Invert `flatten_labels`."""
    return tuple(zip(sender[::2], sender[1::2], strict=True))


def find_varying_labels(senders: Collection[LabelPairs]) -> frozenset[str]:
    """Return the names of the labels whose values are not equal in all senders."""
    if len(senders) < 2:
        return frozenset()
    pair_sets = [set(sender) for sender in senders]
    return frozenset(name for name, _ in set.union(*pair_sets) - set.intersection(*pair_sets))
