"""Output files of a scan: validation of their paths before any work, and streaming writers for scores."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import combinations
from pathlib import Path

import polars as pl

from oddhost.core.errors import OddhostError
from oddhost.core.files import replace_atomically, resolve_symlinks
from oddhost.core.records import TIME_DTYPE
from oddhost.scan.job import ScoreSink

_OptionalPath = str | os.PathLike[str] | None
_EMPTY_SCORES = pl.DataFrame(schema={"time": TIME_DTYPE, "host": pl.String, "score": pl.Float64, "alarm": pl.Boolean})


def check_output_paths(outputs: Mapping[str, _OptionalPath], inputs: Sequence[_OptionalPath] = ()) -> None:
    """Raise OddhostError if an output cannot be written, or would overwrite an input or another output.

    `outputs` maps the name of each option, such as "--report", to its path. Paths that are None are ignored.
    """
    paths = {option: Path(path) for option, path in outputs.items() if path}
    sources = [os.fspath(source) for source in inputs if source is not None]
    for option, path in paths.items():
        if reason := _find_write_error(path) or _find_input_conflict(option, path, sources):
            raise OddhostError(f"{option} {path}: {reason}")
    for (option, path), (other_option, other_path) in combinations(paths.items(), 2):
        if _is_same_file(path, other_path):
            raise OddhostError(f"{option} and {other_option} name the same file, {path}")


def _find_write_error(path: Path) -> str | None:
    directory = resolve_symlinks(path).parent
    if path.exists() and not path.is_file():
        return "is a directory, not a file" if path.is_dir() else "is not a regular file"
    if not directory.is_dir():
        return f"there is no directory {directory}"
    if not os.access(directory, os.W_OK | os.X_OK) or (path.exists() and not os.access(path, os.W_OK)):
        return "no write permission"
    return None


def _find_input_conflict(option: str, path: Path, sources: Sequence[str]) -> str | None:
    # Neither an HTML file nor a state is read as records, and a state is replaced only after it has loaded as one.
    is_allowed_in_source = option == "--state" or (option == "--report" and path.suffix.lower() == ".html")
    for source in sources:
        if _is_same_file(path, Path("/dev/stdin" if source == "-" else source)):
            return "is also an input"
        if not is_allowed_in_source and resolve_symlinks(Path(source)) in resolve_symlinks(path).parents:
            return f"is inside {source}, whose files are inputs; choose a path outside it"
    return None


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return resolve_symlinks(first) == resolve_symlinks(second)


def open_score_writer(path: Path) -> AbstractContextManager[ScoreSink]:
    """Return a context manager whose value appends frames of scores to `path`, so that they are never all in memory.

    The suffix selects the format and is checked at once. The file is replaced only if the block succeeds.
    """
    open_writer = {".csv": _open_csv_writer, ".parquet": _open_parquet_writer}.get(path.suffix.lower())
    if open_writer is None:
        raise OddhostError(f"--scores {path}: the name must end in .csv or .parquet")
    return open_writer(path)


@contextmanager
def _open_csv_writer(path: Path) -> Iterator[ScoreSink]:
    # A spreadsheet evaluates a cell that starts like a formula, unless it has a leading apostrophe.
    escaped_host = pl.col("host").str.replace(r"^(\s*[=+\-@]|[\t\r])", "'${1}")
    with replace_atomically(path) as temp_path, temp_path.open("wb") as file:
        _EMPTY_SCORES.write_csv(file)
        yield lambda scores: scores.with_columns(escaped_host).write_csv(
            file, include_header=False, datetime_format="%Y-%m-%dT%H:%M:%S%.fZ"
        )


@contextmanager
def _open_parquet_writer(path: Path) -> Iterator[ScoreSink]:
    """Write each frame to a part file and concatenate the parts on exit, since Parquet cannot be appended to."""
    with replace_atomically(path) as temp_path:
        parts: list[Path] = []

        def write_part(scores: pl.DataFrame) -> None:
            parts.append(temp_path.with_name(f"part-{len(parts)}"))
            scores.write_parquet(parts[-1], compression="lz4")

        yield write_part
        all_scores = pl.scan_parquet(parts, glob=False, hive_partitioning=False) if parts else _EMPTY_SCORES.lazy()
        all_scores.sink_parquet(temp_path)
