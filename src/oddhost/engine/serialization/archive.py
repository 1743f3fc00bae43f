"""A saved state: an uncompressed zip of the settings, the log of verdicts, and a blob for each host."""

import json
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from oddhost.core.errors import InputError
from oddhost.core.files import replace_atomically
from oddhost.engine.interface import Engine
from oddhost.engine.serialization import DECODE_ERRORS, describe_later_format, dump_feedback_log, load_feedback_log
from oddhost.engine.serialization.mapper import FORMAT_VERSION
from oddhost.engine.serialization.signature import read_pipeline_name
from oddhost.engine.settings import EngineSettings
from oddhost.knowledge import Knowledge

_HEADER_MEMBER, _FEEDBACK_MEMBER, _HOSTS_PREFIX = "monitor.json", "lessons", "hosts/"
_MAX_MEMBER_BYTES = 2**30
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError)
_NOT_A_STATE = "is not a state that oddhost saved"


class _StoredHeader(TypedDict):
    format: str
    version: int
    timezone: str | None
    sensitivity: float
    mute: list[str]
    knowledge: Any


def save_archive(path: Path, engine: Engine) -> None:
    """Write all of an engine's state to `path`, atomically."""
    settings = engine.settings
    header = _StoredHeader(
        format="oddhost state",
        version=FORMAT_VERSION,
        timezone=settings.timezone,
        sensitivity=settings.sensitivity,
        mute=list(settings.mute),
        knowledge=settings.knowledge.overrides,
    )
    with replace_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(_HEADER_MEMBER, json.dumps(header, indent=2))
        archive.writestr(_FEEDBACK_MEMBER, dump_feedback_log(engine.feedback))
        for index, name in enumerate(engine.host_names):
            archive.writestr(f"{_HOSTS_PREFIX}{index}", engine.export_host(name))


def load_archive(path: Path) -> Engine:
    """Read a saved state. Raises InputError if it is damaged, in a later format, or no state at all."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            if method := read_pipeline_name(path):
                raise InputError(
                    str(path), f"is a state of --detector {method}; this needs one of the default detector"
                )
            raise InputError(str(path), _NOT_A_STATE)
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_archive(archive, str(path), os.fstat(file.fileno()).st_size)
        except InputError:
            raise
        except (*DECODE_ERRORS, *_ZIP_ERRORS, OSError) as error:
            raise InputError(str(path), f"the saved state is damaged ({error.__cause__ or error})") from None


def _read_archive(archive: zipfile.ZipFile, source: str, file_size: int) -> Engine:
    if _HEADER_MEMBER not in archive.namelist():
        raise InputError(source, _NOT_A_STATE)
    members = archive.infolist()
    if any(member.compress_type or member.file_size > _MAX_MEMBER_BYTES for member in members):
        raise ValueError("a member is compressed or larger than 1 GB")
    if sum(member.file_size for member in members) > file_size:
        raise ValueError("its members overlap")
    document = json.loads(archive.read(_HEADER_MEMBER))
    if document["version"] > FORMAT_VERSION:
        raise InputError(source, describe_later_format(document["version"]))
    header = msgspec.convert(document | {"sensitivity": float(document["sensitivity"])}, _StoredHeader)
    settings = EngineSettings(
        header["timezone"], Knowledge(header["knowledge"]), header["sensitivity"], tuple(header["mute"])
    )
    engine = Engine(settings, load_feedback_log(archive.read(_FEEDBACK_MEMBER), "the log of verdicts"))
    for member in members:
        if member.filename.startswith(_HOSTS_PREFIX):
            engine.import_host(archive.read(member))
    for record in engine.feedback:
        if record.host not in engine:
            raise ValueError(f"a verdict is on the unknown host {record.host!r}")
    return engine
