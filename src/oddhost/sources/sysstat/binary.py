"""Read binary saNN files. Their layout changes between versions, so sysstat's own sadf converts them to text."""

import os
import shutil
import subprocess
from pathlib import Path

import polars as pl

from oddhost.core.errors import InputError
from oddhost.core.records import KEY_COLUMNS
from oddhost.core.temporary import create_temporary_file
from oddhost.sources.decoding import decode_text
from oddhost.sources.errors import emit_warning
from oddhost.sources.merging import RecordChunk
from oddhost.sources.sysstat import sadf_json, sadf_text
from oddhost.sources.sysstat.assembly import assemble_chunks

MAGIC_NUMBERS = (b"\x96\xd5", b"\xd5\x96")  # little-endian and big-endian

_ALL_ACTIVITIES_AS_TOTALS = ["-A", "-P", "all", "-I", "SUM"]
_EXPORT_ADVICE = "on the host that recorded it, run `sadf -d FILE -- -A > FILE.csv` and read that"
_CORRUPTION_MESSAGES = (
    "End of system activity file unexpected",
    "Error while reading system activity file",
    "Invalid data read",
)


def read_binary_file(path: Path, source: str) -> list[RecordChunk]:
    """Read the records of a binary file. If it is corrupt or truncated, warn and return those before that point."""
    with create_temporary_file() as export_path:
        if _run_sadf(path, source, "-d", export_path):
            return assemble_chunks(sadf_text.parse_sections(export_path, source), source, None)
        # -d makes one pass per activity and stops at the corruption in the first pass. -j exports sample by sample.
        _run_sadf(path, source, "-j", export_path)
        chunks = assemble_chunks(sadf_json.parse_sections(export_path, source, warn_if_truncated=False), source, None)
    sample_count = pl.concat(chunk.frame[KEY_COLUMNS] for chunk in chunks).n_unique()
    emit_warning(source, f"is truncated or corrupt; read the {sample_count:,} samples before that point")
    return chunks


def _run_sadf(path: Path, source: str, format_flag: str, output_path: Path) -> bool:
    """Export the recording to `output_path`, and return whether sadf reached its end."""
    sadf = shutil.which("sadf")
    if sadf is None:
        cause = f"is a binary sysstat file, and sadf is not installed; install sysstat or, {_EXPORT_ADVICE}"
        raise InputError(source, cause)
    # The S_ variables change how sysstat writes times and colours.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("S_")} | {"LC_ALL": "C"}
    with output_path.open("wb") as output:
        command = [sadf, format_flag, str(path.absolute()), "--", *_ALL_ACTIVITIES_AS_TOTALS]
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, env=environment, check=False)
    error_text = " ".join(decode_text(result.stderr, errors="replace").replace(str(path.absolute()), source).split())
    is_empty = output_path.stat().st_size == 0
    if result.returncode == 0 and not (is_empty and error_text):
        return True
    if error_text.startswith(_CORRUPTION_MESSAGES):
        if is_empty:
            raise InputError(source, "is truncated or corrupt before its first sample")
        return False
    detail = error_text or f"exit status {result.returncode}"
    raise InputError(source, f"is corrupt or from another version of sysstat (sadf: {detail}); {_EXPORT_ADVICE}")
