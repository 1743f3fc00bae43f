"""Resolve the sources that the user named to plain files: directories, standard input, pipes and compression."""

import bz2
import gzip
import lzma
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import IO, Any

from oddhost.core.errors import InputError
from oddhost.core.temporary import create_temporary_file
from oddhost.sources import limits
from oddhost.sources.errors import emit_warning

Source = str | PathLike[str]

HEAD_BYTES = 64 << 10

_OPENER_BY_MAGIC: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\x00": lzma.open,
}
# pandas, DuckDB and Spark write these beside the data: summaries, which look like corrupt Parquet, and checksums.
_SIDECAR_FILE = re.compile(r"_SUCCESS|_(common_)?metadata|\..+\.crc")


@dataclass(frozen=True)
class InputFile:
    """A regular file to read."""

    path: Path
    name: str  # for messages
    size: int  # bytes as stored, also if `path` is a decompressed copy
    in_directory: bool = False  # found by searching a directory, not named by the user


@contextmanager
def wrap_os_errors(source: str) -> Iterator[None]:
    """Convert an OSError to an InputError about `source`."""
    try:
        yield
    except OSError as error:
        raise InputError(source, error.strerror or str(error)) from None


def find_files(sources: Iterable[Source], stack: ExitStack) -> list[InputFile]:
    """List the files of `sources`. Readers open a file repeatedly, so a pipe is copied to a file that `stack` owns."""
    files: list[InputFile] = []
    for source in sources:
        path = Path(source)
        name = "standard input" if source == "-" else str(source)
        with wrap_os_errors(name):
            if source == "-":
                files.append(_copy_pipe(sys.stdin.buffer, name, stack.enter_context(create_temporary_file())))
            elif path.is_dir():
                files.extend(_walk_directory(path, set()))
            elif path.is_file():
                files.append(InputFile(path, name, path.stat().st_size))
            elif path.is_char_device():
                raise InputError(name, "is a device, not a file")
            else:
                with path.open("rb") as pipe:
                    files.append(_copy_pipe(pipe, name, stack.enter_context(create_temporary_file())))
    return files


def read_head(path: Path) -> bytes:
    """Read the first bytes of a file, from which its format is detected."""
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


@contextmanager
def decompress_file(file: InputFile) -> Iterator[Path]:
    """Yield the path of a temporary decompressed copy if the file is gzip, bzip2 or xz, and otherwise its own."""
    head = read_head(file.path)
    opener = next((opener for magic, opener in _OPENER_BY_MAGIC.items() if head.startswith(magic)), None)
    if opener is None:
        yield file.path
        return
    with create_temporary_file() as path:
        with opener(file.path) as decompressed, path.open("wb") as output:
            _copy_decompressed(file, decompressed, output)
        yield path


def _copy_pipe(pipe: IO[bytes], name: str, path: Path) -> InputFile:
    with path.open("wb") as output:
        shutil.copyfileobj(pipe, output)
    return InputFile(path, name, path.stat().st_size)


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[InputFile]:
    if directory.resolve() in visited:
        return
    visited.add(directory.resolve())
    with wrap_os_errors(str(directory)):
        paths = sorted(directory.iterdir())
    for path in paths:
        name = str(path) if str(path).isprintable() else repr(str(path))
        if _SIDECAR_FILE.fullmatch(path.name):
            continue
        if path.name.startswith("."):
            emit_warning(name, "skipped: it is hidden")
        elif path.is_dir():
            yield from _walk_directory(path, visited)
        elif path.is_file():
            yield InputFile(path, name, path.stat().st_size, in_directory=True)
        else:
            emit_warning(name, "skipped: it is not a regular file")


def _copy_decompressed(file: InputFile, decompressed: IO[bytes], output: IO[bytes]) -> None:
    max_bytes = limits.DECOMPRESSED_BYTES.compute_maximum(file.size)
    try:
        while chunk := decompressed.read(1 << 20):
            output.write(chunk)
            if output.tell() > max_bytes:
                cause = f"expands to more than {limits.DECOMPRESSED_BYTES.ratio} times its size, which is the limit"
                raise InputError(file.name, f"{cause}; decompress it first if it is a valid recording")
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise InputError(file.name, f"the compressed data is corrupt or truncated ({error})") from None
    except MemoryError:  # An xz header can demand a dictionary of 4 GB.
        raise InputError(file.name, "there is not enough memory to decompress it") from None
