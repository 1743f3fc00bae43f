"""The schema of the JSON inventory file, and its validation errors.

The schema is made of named tuples, because building Pydantic models would slow down the start of `oddhost plan`.
"""

import json
from collections import Counter
from collections.abc import Callable
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from oddhost.core.errors import InputError, OddhostError

MAX_FILE_BYTES = 64 * 2**20
MAX_NUMBER = 1e9
MAX_TEXT_LENGTH = 1000

_MAX_QUOTED_LENGTH = 60
_MIN_KEY_SIMILARITY = 0.8
# If one of these keys is present, a similar key (`hostname`, `cost`) is custom data and not a typo.
_DESCRIPTIVE_KEYS = ("name", "cpus", "memory_gb", "monitored_as", "host")


class HostEntry(NamedTuple):
    """An entry of `hosts`. The sizes are optional if libvirt reports them."""

    name: str
    cpus: float | None = None
    memory_gb: float | None = None
    monitored_as: str | None = None
    uri: str | None = None


class VmEntry(NamedTuple):
    """An entry of `vms`. The host and the sizes are optional if libvirt reports them."""

    name: str
    cpus: float | None = None
    memory_gb: float | None = None
    monitored_as: str | None = None
    host: str | None = None
    group: str | None = None
    pinned: bool = False
    hosts: tuple[str, ...] | None = None


class GroupEntry(NamedTuple):
    """An entry of `groups`."""

    name: str
    anti_affinity: bool = True
    pinned: bool = False
    hosts: tuple[str, ...] | None = None


class InventoryFile(NamedTuple):
    """The top-level object of an inventory file."""

    hosts: tuple[HostEntry, ...] = ()
    vms: tuple[VmEntry, ...] = ()
    groups: tuple[GroupEntry, ...] = ()
    cpu_overcommit: float = 1.0
    memory_overcommit: float = 1.0


class _ValueRule(NamedTuple):
    """The valid values of a key. `description` completes the error message "KEY must be ..."."""

    description: str
    is_valid: Callable[[Any], bool]


def _is_valid_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip()) and len(value) <= MAX_TEXT_LENGTH and value.isprintable()


_TEXT = _ValueRule(f"a line of text of 1 to {MAX_TEXT_LENGTH:,} characters", _is_valid_text)
_SIZE = _ValueRule(
    f"a number from 0 to {MAX_NUMBER:,.0f}", lambda value: isinstance(value, float) and 0 <= value <= MAX_NUMBER
)
_FACTOR = _ValueRule("a number above 0", lambda value: _SIZE.is_valid(value) and value > 0)
_FLAG = _ValueRule("true or false", lambda value: isinstance(value, bool))
_LIST = _ValueRule("a list", lambda value: isinstance(value, list))
_HOST_NAMES = _ValueRule(
    "a list of host names", lambda value: _LIST.is_valid(value) and all(map(_is_valid_text, value))
)
_ENTRY_RULES = {
    **dict.fromkeys(("name", "monitored_as", "uri", "host", "group"), _TEXT),
    **dict.fromkeys(("cpus", "memory_gb"), _SIZE),
    **dict.fromkeys(("pinned", "anti_affinity"), _FLAG),
    "hosts": _HOST_NAMES,
}
_TOP_LEVEL_RULES = {
    **dict.fromkeys(("hosts", "vms", "groups"), _LIST),
    **dict.fromkeys(("cpu_overcommit", "memory_overcommit"), _FACTOR),
}
_ENTRY_TYPES = {"hosts": ("host", HostEntry), "vms": ("VM", VmEntry), "groups": ("group", GroupEntry)}
_ObjectType = type[HostEntry | VmEntry | GroupEntry | InventoryFile]
# Constraint names that belong in another kind of object, or that differ too much from the key to be a typo.
_MISPLACED_KEYS: dict[_ObjectType, tuple[str, ...]] = {
    HostEntry: ("url", "vms", "pinned", "overcommit", "cpu_overcommit", "memory_overcommit"),
    VmEntry: ("pin", "anti_affinity", "affinity", "allowed_hosts", "migratable", "movable"),
    GroupEntry: ("pin", "affinity", "allowed_hosts", "vms", "members"),
    InventoryFile: ("anti_affinity", "affinity", "pinned", "overcommit", "rules", "constraints"),
}


class _InvalidObjectError(Exception):
    """A JSON object is invalid. The message is the text that follows the object's name."""


def read_inventory_file(path: Path) -> InventoryFile:
    """Read and validate an inventory file. Raise InputError with the file, and the line or entry, if it is invalid."""
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise OddhostError(f"an inventory may be at most {MAX_FILE_BYTES // 2**20} MiB")
        return _parse_inventory(json.loads(content, parse_int=float, object_pairs_hook=_build_object))
    except _InvalidObjectError as error:
        raise InputError(str(path), f"the inventory{error}") from None
    except json.JSONDecodeError as error:
        raise InputError(str(path), f"not valid JSON at column {error.colno}: {error.msg}", error.lineno) from None
    except UnicodeError:
        raise InputError(str(path), "not UTF-8 text") from None
    except RecursionError:
        raise InputError(str(path), "nested too deeply for an inventory") from None
    except OSError as error:
        raise InputError(str(path), error.strerror or str(error)) from None
    except OddhostError as error:
        raise InputError(str(path), str(error)) from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object and reject duplicate keys, of which the JSON parser would silently keep the last."""
    json_object = dict(pairs)
    if len(json_object) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        subject = f"the entry {json_object['name']!r}" if _is_valid_text(json_object.get("name")) else "an object"
        raise OddhostError(f"{subject} has the key {key!r:.{_MAX_QUOTED_LENGTH}} twice")
    return json_object


def _parse_inventory(document: Any) -> InventoryFile:
    fields = _validate_object(InventoryFile, document, _TOP_LEVEL_RULES)
    for key, (kind, entry_type) in _ENTRY_TYPES.items():
        fields[key] = tuple(
            _parse_entry(entry_type, data, kind, number) for number, data in enumerate(fields.get(key, ()), 1)
        )
        for name, name_count in Counter(entry.name for entry in fields[key]).items():
            if name_count > 1:
                raise _InvalidObjectError(f": {kind} {name!r} is listed twice")
    declared = InventoryFile(**fields)
    _check_group_spellings([*(group.name for group in declared.groups), *(vm.group for vm in declared.vms if vm.group)])
    return declared


def _parse_entry(entry_type: _ObjectType, data: Any, kind: str, number: int) -> Any:
    try:
        fields = _validate_object(entry_type, data, _ENTRY_RULES)
        if "name" not in fields:
            raise _InvalidObjectError(" lacks 'name'")
    except _InvalidObjectError as error:
        has_name = isinstance(data, dict) and _is_valid_text(data.get("name"))
        subject = f"{kind} {data['name']!r}" if has_name else f"{kind} number {number}"
        raise OddhostError(f"{subject}{error}") from None
    if "hosts" in fields:
        fields["hosts"] = tuple(sorted(set(fields["hosts"])))
    return entry_type(**fields)


def _validate_object(object_type: _ObjectType, data: Any, rules: dict[str, _ValueRule]) -> dict[str, Any]:
    """Return the known keys of `data` that are not null. Others are ignored, unless they resemble a constraint."""
    if not isinstance(data, dict):
        raise _InvalidObjectError(f" must be a JSON object, got {_format_json_value(data)}")
    fields = {}
    for key, value in data.items():
        if key not in object_type._fields:
            _check_unknown_key(object_type, key, data)
        elif value is not None:
            if not rules[key].is_valid(value):
                actual = "" if key == "uri" else f", got {_format_json_value(value)}"  # A URI may contain a password.
                raise _InvalidObjectError(f": {key!r} must be {rules[key].description}{actual}")
            fields[key] = value
    return fields


def _check_group_spellings(group_names: list[str]) -> None:
    """Reject near-identical group names, because the VMs of a misspelt group would lose its constraints."""
    first_spellings: dict[str, str] = {}
    for name in group_names:
        first = first_spellings.setdefault(normalize("NFKC", name).casefold().strip(" ."), name)
        if first != name:
            raise _InvalidObjectError(
                f": the group names {first!r} and {name!r} are almost equal; make them equal or distinct"
            )


def _check_unknown_key(object_type: _ObjectType, key: str, data: dict[str, Any]) -> None:
    similar_key = _find_similar_key(key[:_MAX_QUOTED_LENGTH], object_type._fields + _MISPLACED_KEYS[object_type])
    quoted_key = repr(key)[:_MAX_QUOTED_LENGTH]
    if similar_key in _MISPLACED_KEYS[object_type]:
        raise _InvalidObjectError(f": {quoted_key} would have no effect; the keys are {', '.join(object_type._fields)}")
    if similar_key and not (similar_key in data and similar_key in _DESCRIPTIVE_KEYS):
        raise _InvalidObjectError(f": unknown key {quoted_key}; did you mean {similar_key!r}?")


@lru_cache(1024)
def _find_similar_key(key: str, candidates: tuple[str, ...]) -> str | None:
    return next(iter(get_close_matches(key.lower().strip(), candidates, 1, _MIN_KEY_SIMILARITY)), None)


def _format_json_value(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an invalid list"
    return json.dumps(value).removesuffix(".0")[:_MAX_QUOTED_LENGTH]
