"""The first line of a state that one of the papers' pipelines saved, by which the engine can tell it from its own."""

import re
from pathlib import Path

_PREFIX = b"oddhost pipeline "
_SIGNATURE_PATTERN = re.compile(_PREFIX + rb"([a-z]{1,32})\n")
_MAX_SIGNATURE_BYTES = 64


def encode_signature(method: str) -> bytes:
    """Return the first line of a state of the pipeline `method`."""
    return _PREFIX + method.encode() + b"\n"


def read_pipeline_name(path: Path) -> str | None:
    """Return the name of the pipeline that saved `path`, or None if the file is not a pipeline's state."""
    with path.open("rb") as file:
        match = _SIGNATURE_PATTERN.fullmatch(file.readline(_MAX_SIGNATURE_BYTES))
    return match[1].decode() if match else None
