"""Load the snapshots of the released interfaces, and find what the current code lacks of them.

A snapshot is a lower bound: additions pass and removals fail. Edit one only to record what a new release adds, or to
accept a breaking change that the changelog announces.
"""

import json
from pathlib import Path

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")


def load_snapshot(name):
    return json.loads((SNAPSHOT_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def find_incompatibilities(expected, actual, path=""):
    """Return a message for each part of the JSON value `expected` that is missing from `actual` or differs in it.

    `actual` may have additional dictionary keys and list items, and list order is ignored.
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        messages = []
        for key, value in expected.items():
            if key in actual:
                messages += find_incompatibilities(value, actual[key], f"{path}/{key}")
            else:
                messages.append(f"{path}/{key}: missing")
        return messages
    if isinstance(expected, list) and isinstance(actual, list):
        return [
            f"{path}: no item matches {item!r}"
            for item in expected
            if all(find_incompatibilities(item, candidate) for candidate in actual)
        ]
    return [] if expected == actual else [f"{path}: expected {expected!r}, got {actual!r}"]
