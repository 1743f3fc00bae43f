"""Detect the format of a sysstat file, and dispatch to its parser."""

import re
from collections.abc import Iterable

from oddhost.core.errors import InputError
from oddhost.sources import limits
from oddhost.sources.decoding import decode_text
from oddhost.sources.errors import check_expansion
from oddhost.sources.files import InputFile, read_head
from oddhost.sources.merging import RecordChunk
from oddhost.sources.options import ReaderOptions
from oddhost.sources.sysstat import binary, sadf_json, sadf_text, sar_text
from oddhost.sources.sysstat.assembly import assemble_chunks
from oddhost.sources.sysstat.sections import ActivitySection

MAX_FILE_BYTES = 1 << 30

_TEXT_SIGNATURES = {
    "sadf_json": re.compile(r'\{\s*"sysstat"\s*:\s*\{'),
    "sadf_text": re.compile(sadf_text.HEADER_PATTERN, re.MULTILINE | re.IGNORECASE),
    "sar_text": re.compile(f"{sar_text.BANNER_PATTERN}|{sar_text.CPU_HEADER_PATTERN}", re.MULTILINE),
}


def is_sysstat(head: bytes) -> bool:
    """Return whether a file that starts with these bytes is in one of sysstat's formats."""
    return _detect_format(head) is not None


def read_sysstat(file: InputFile, options: ReaderOptions) -> list[RecordChunk]:
    """Read one decompressed file into the chunks that `assemble_chunks` returns."""
    path, source, size = file.path, file.name, file.path.stat().st_size
    check_expansion(source, file.size, size, "bytes of sysstat data", limits.SYSSTAT_BYTES)
    if size > MAX_FILE_BYTES:
        cause = f"is larger than {MAX_FILE_BYTES >> 30} GB, the limit for one sysstat file; split it by day"
        raise InputError(source, cause)
    sections: Iterable[ActivitySection]
    match _detect_format(read_head(path)):
        case "binary":
            return binary.read_binary_file(path, source)
        case "sadf_json":
            sections = sadf_json.parse_sections(path, source)
        case "sadf_text":
            sections = sadf_text.parse_sections(path, source)
        case "sar_text":
            sections = sar_text.parse_sections(path, source, options.date_order)
        case _:
            raise InputError(source, "is not a sysstat recording")
    return assemble_chunks(sections, source, options.timezone)


def _detect_format(head: bytes) -> str | None:
    if head.startswith(binary.MAGIC_NUMBERS):
        return "binary"
    text = decode_text(head, errors="replace").replace("\r", "\n")
    return next((name for name, signature in _TEXT_SIGNATURES.items() if signature.search(text)), None)
