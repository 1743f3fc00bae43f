"""The container of stored state: one line of JSON, then the raw arrays that it refers to. Loading runs no code.

The JSON has the format's `version`, the `kind` of value, the `value`, and the lists of metric `names` in it. An object
in the value that has the `type` "array" or "names" is a reference.
"""

import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

_PLAIN_DTYPES = {name: np.dtype(name) for name in ("bool", "int8", "int32", "int64", "float32", "float64")}
_PLAIN_DTYPE_NAMES = {dtype: name for name, dtype in _PLAIN_DTYPES.items()}
_MAX_DIMENSIONS = 4


class NameList:
    """A list of metric names. It is stored once in a blob, however many samples have it."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names


class Blob(NamedTuple):
    """A decoded blob."""

    version: object
    kind: object
    value: Any


def encode_blob(version: int, kind: str, value: object) -> bytes:
    """Encode a JSON value that may also hold arrays and `NameList`s."""
    arrays, name_lists = bytearray(), dict[tuple[str, ...], int]()

    def to_reference(part: object) -> dict[str, object]:
        if isinstance(part, NameList):
            return {"type": "names", "number": name_lists.setdefault(part.names, len(name_lists))}
        if not isinstance(part, np.ndarray):
            raise TypeError(f"cannot store a value of type {type(part).__name__}")
        start = len(arrays)
        arrays.extend(part.tobytes())
        dtype = describe_dtype(part.dtype) if part.dtype.names else _PLAIN_DTYPE_NAMES[part.dtype]
        return {"type": "array", "dtype": dtype, "shape": part.shape, "start": start}

    value_json = json.dumps(value, default=to_reference)  # this collects the names, so it comes first
    header = json.dumps({"version": version, "kind": kind, "names": list(name_lists)})
    return f'{header[:-1]}, "value": {value_json}}}\n'.encode() + arrays


def decode_blob(data: bytes, named_dtypes: Mapping[str, np.dtype[Any]]) -> Blob:
    """Decode a blob of any version. `named_dtypes` are the structured dtypes that old versions refer to by name."""
    line_end = data.index(b"\n")
    document = json.loads(data[:line_end])
    name_lists = [NameList(tuple(map(str, names))) for names in document["names"]]
    dtypes, offset = {**_PLAIN_DTYPES, **named_dtypes}, 0

    def resolve(part: Any) -> Any:
        nonlocal offset
        if isinstance(part, list):
            return [resolve(item) for item in part]
        if not isinstance(part, dict):
            return part
        if part.get("type") == "names":
            return name_lists[part["number"]]
        if part.get("type") != "array":
            return {key: resolve(item) for key, item in part.items()}
        description, shape = part["dtype"], part["shape"]
        dtype = dtypes[description] if description in dtypes else parse_dtype(description)
        # Arrays that shared their bytes could fill any amount of memory from a small file.
        if part["start"] != offset:
            raise ValueError(f"an array must start at byte {offset}, got {part['start']}")
        if len(shape) > _MAX_DIMENSIONS or not all(0 <= length <= len(data) for length in shape):
            raise ValueError(f"an array has the invalid shape {shape}")
        raw = np.frombuffer(data, np.uint8, math.prod(shape) * dtype.itemsize, line_end + 1 + offset)
        offset += len(raw)
        return raw.copy().view(dtype).reshape(shape)

    return Blob(document.get("version"), document.get("kind"), resolve(document["value"]))


@lru_cache(maxsize=8)
def describe_dtype(dtype: np.dtype[np.void]) -> str:
    """Describe a flat structured dtype: its item size, then `key:type:shape:offset` for each field."""
    words = [str(dtype.itemsize)]
    for key, (field_dtype, offset, *_) in (dtype.fields or {}).items():
        words.append(f"{key}:{field_dtype.base.name}:{'x'.join(map(str, field_dtype.shape))}:{offset}")
    return " ".join(words)


@lru_cache(maxsize=8)
def parse_dtype(description: str) -> np.dtype[np.void]:
    """Invert `describe_dtype`."""
    item_size, *fields = description.split(" ")
    keys, names, shapes, offsets = zip(*(field.split(":") for field in fields), strict=True)
    formats = [
        (_PLAIN_DTYPES[name], tuple(map(int, shape.split("x"))) if shape else ())
        for name, shape in zip(names, shapes, strict=True)
    ]
    layout: Any = {"names": keys, "formats": formats, "offsets": list(map(int, offsets)), "itemsize": int(item_size)}
    dtype: np.dtype[np.void] = np.dtype(layout)
    return dtype
