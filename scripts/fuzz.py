"""Fuzz the project's own parsers. Each input must give a result or an OddhostError, within the time and memory limits.

    python -m scripts.fuzz [PARSER ...] [--inputs N] [--seed N] [--keep DIRECTORY]

With NUMBA_BOUNDSCHECK=1 and an empty NUMBA_CACHE_DIR, an out-of-bounds index in compiled code is a finding too.
"""

import argparse
import gzip
import io
import json
import lzma
import math
import multiprocessing
import re
import resource
import traceback
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import cramjam
import numpy as np
import polars as pl

import oddhost
from oddhost.core.errors import OddhostError
from oddhost.engine.feedback.naming import compute_similarity
from oddhost.engine.interface import Engine
from oddhost.engine.serialization import dump_incident, load_incident
from oddhost.knowledge import Knowledge
from oddhost.report import html_report
from oddhost.report.serialization import serialize_incident, serialize_verdict
from oddhost.report.timeline import ScoreSummary
from oddhost.sources.otlp.body import convert_json_to_protobuf, decompress_gzip
from oddhost.sources.otlp.decoder import decode_otlp
from oddhost.sources.prometheus.remote_write import RemoteWriteDecoder
from oddhost.sources.series import SampleBatch
from tests.sources.prometheus.write_requests import encode_write_request

TIMEOUT_SECONDS = 10
MAX_MEMORY_BYTES = 2 << 30
ACCEPTED, REJECTED = "accepted", "rejected"

_COMPILE_TIMEOUT_SECONDS = 300
_NUMERIC_DTYPES = ["int8", "int64", "float32", "float64"]
_TESTS_DIRECTORY = Path(__file__).parent.parent / "tests"
_RELEASE_DIRECTORY = _TESTS_DIRECTORY / "releases" / "0.1.0"
_EXTREME_INTEGERS = [0, 1, -1, 2, 127, 5000, 2**31 - 1, -(2**31), 2**62, 2**63 - 1, -(2**63)]
_EXTREME_FLOATS = [0.0, -1.0, 1e-300, 1e30, -1e300, float("inf"), float("nan")]
_JSON_VALUES = [
    *_EXTREME_INTEGERS,
    *_EXTREME_FLOATS,
    10**400,
    None,
    True,
    "",
    "x",
    "\ud800",
    "\0",
    "9" * 30,
    [],
    [[]],
    [None],
    {},
    {"": {}},
]
_TOKENS = [
    *b'; , " # [...] CPU CPU* all -1 nan inf 1e999 24:00:00 23:59:60 PM UTC CET DEV IFACE INTR MOUNTPOINT'.split(),
    *b"0000-01-01 9999-12-31 +262142-12-31 99999999999999999999 \\ud800 \xff \0 \xff\xff\xff\xff\x0f".split(),
    *(word.encode() for word in ("", " ", "\n", "\r", "\t", "٣", "٠٣", "²", "\u2028", "\x1c", "[" * 2000, "9" * 5000)),
]


class FuzzTarget(NamedTuple):
    """A parser, a valid input for it, and the mutation that suits its format."""

    load_valid_input: Callable[[], bytes]
    mutate: Callable[[bytes, Random], bytes]
    parse: Callable[[Path], None]


def mutate_bytes(data: bytes, rng: Random) -> bytes:
    offset, length = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 8, 100])
    before, part, after = data[:offset], data[offset : offset + length], data[offset + length :]
    middle = rng.choice([b"", part * 2, part * 50, rng.randbytes(len(part)), rng.choice(_TOKENS)])
    return before if rng.random() < 0.1 else before + middle + after


def overwrite_byte(data: bytes, rng: Random) -> bytes:
    """Usually replace one byte, which keeps most length fields of a binary format valid."""
    offset = rng.randrange(len(data) + 1)
    return data[:offset] + rng.randbytes(1) + data[offset + 1 :] if rng.random() < 0.8 else mutate_bytes(data, rng)


def mutate_text(data: bytes, rng: Random) -> bytes:
    """Delete, repeat, copy or replace a line, a field or a number."""
    if rng.random() < 0.2:
        return mutate_bytes(data, rng)
    parts = re.split(rng.choice([rb"(?<=\n)", rb"([;\s]+)", rb"(\d+)"]), data)
    offset = rng.randrange(len(parts) if rng.random() < 0.7 else min(len(parts), 40))
    end = offset + rng.choice([1, 1, 1, 2, len(parts)])
    parts[offset:end] = [rng.choice([b"", parts[offset] * 2, rng.choice(parts), *rng.sample(_TOKENS, 2)])]
    return b"".join(parts)


def mutate_json(data: bytes, rng: Random) -> bytes:
    try:
        root = [json.loads(data)]
    except (ValueError, RecursionError):
        return mutate_text(data, rng)
    locations: list[tuple[Any, Any]] = [(root, 0)]
    for parent, key in locations:
        if isinstance(node := parent[key], dict | list):
            locations += [(node, child_key) for child_key in (node if isinstance(node, dict) else range(len(node)))]
    (parent, key), (other, other_key) = rng.choice(locations), rng.choice(locations)
    if rng.random() < 0.15 and parent is not root:
        del parent[key]
    elif type(parent[key]) is int and rng.random() < 0.5:
        parent[key] += rng.choice([-1, 1, -8, 8])
    else:
        parent[key] = json.loads(json.dumps(other[other_key])) if rng.random() < 0.25 else rng.choice(_JSON_VALUES)
    return json.dumps(root[0]).encode()


def mutate_json_or_text(data: bytes, rng: Random) -> bytes:
    return rng.choice([mutate_json, mutate_json, mutate_text])(data, rng)


def _find_array_descriptors(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict) and node.get("type") == "array":
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _find_array_descriptors(child)


def _measure_item_sizes(header: bytes, payload: bytes) -> dict[str, int]:
    """Return the item size of each dtype in a blob, from the offsets of its arrays, so that no layout is needed."""
    arrays = [array for array in _find_array_descriptors(json.loads(header)) if math.prod(array["shape"])]
    ends = [*(array["start"] for array in arrays[1:]), len(payload)]
    item_sizes = {
        str(array["dtype"]): (end - array["start"]) // math.prod(array["shape"])
        for array, end in zip(arrays, ends, strict=True)
    }
    return item_sizes | {name: np.dtype(name).itemsize for name in _NUMERIC_DTYPES}


def _choose_extreme_value(dtype_name: str, rng: Random) -> bytes:
    dtype = np.dtype(dtype_name)
    with np.errstate(over="ignore"):
        return np.array(rng.choice(_EXTREME_FLOATS if dtype.kind == "f" else _EXTREME_INTEGERS)).astype(dtype).tobytes()


def _mutate_and_repack(header: bytes, payload: bytes, rng: Random) -> bytes:
    """Mutate the JSON or an array's shape, dtype or values, and recompute the offsets to keep the blob parsable."""
    item_sizes = _measure_item_sizes(header, payload)
    mutates_json = rng.random() < 0.5
    document = json.loads(mutate_json(header, rng) if mutates_json else header)
    arrays, new_payload = list(_find_array_descriptors(document)), b""
    target = None if mutates_json else rng.choice(arrays)
    for array in arrays:
        shape, fill_value = array["shape"], None
        if array is target:
            match rng.randrange(6):
                case 0:
                    array["dtype"] = rng.choice(_NUMERIC_DTYPES)
                case 1:
                    shape[:] = rng.choice([shape[1:], shape[::-1], [*shape, 1]])
                case 2 | 3:
                    axis = rng.randrange(len(shape))
                    shape[axis] = rng.choice([0, 1, shape[axis] + 1])
                case _:
                    dtype_name = array["dtype"] if array["dtype"] in _NUMERIC_DTYPES else rng.choice(_NUMERIC_DTYPES)
                    fill_value = _choose_extreme_value(dtype_name, rng)
        size = min(math.prod(map(int, shape)) * item_sizes.get(str(array["dtype"]), 1), 2 * len(payload))
        content = fill_value * size if fill_value else payload[array["start"] :]
        array["start"] = len(new_payload)
        new_payload += content[:size].ljust(size, b"\0")
    return json.dumps(document).encode() + b"\n" + new_payload


def mutate_blob(data: bytes, rng: Random) -> bytes:
    """Mutate a stored blob, which is a line of JSON followed by the bytes of the arrays that it describes."""
    header, _, payload = data.partition(b"\n")
    try:
        if (draw := rng.random()) < 0.6:
            return _mutate_and_repack(header, payload, rng)
        if draw < 0.7:
            return header + b"\n" + overwrite_byte(payload, rng)
        # The scalar fields of a structured array are near its start.
        start = rng.choice(list(_find_array_descriptors(json.loads(header))))["start"]
        value = _choose_extreme_value(rng.choice(_NUMERIC_DTYPES), rng)
        offset = start + len(value) * rng.randrange(100)
        return header + b"\n" + (payload[:offset] + value + payload[offset + len(value) :])[: len(payload)]
    except (ValueError, LookupError, TypeError, OverflowError):  # the descriptors of the arrays are corrupt
        return mutate_json(header, rng) + b"\n" + payload


def mutate_state(data: bytes, rng: Random) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
    except Exception:  # an earlier mutation corrupted the zip structure
        return data
    if rng.random() < 0.05 or not members:
        return data[:-300] + overwrite_byte(data[-300:], rng)
    name = rng.choice(list(members))
    members[name] = (mutate_json if name.endswith(".json") else mutate_blob)(members[name], rng)
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        for name, member in members.items():
            archive.writestr(zipfile.ZipInfo(name), member)
    return output.getvalue()


def read_file(path: Path) -> None:
    oddhost.read(path, timezone="Europe/Berlin" if path.stat().st_size % 2 else None)


def exercise_state(path: Path) -> None:
    monitor, scores = oddhost.Monitor.load(path), ScoreSummary()
    monitor.hosts(), monitor.incidents(), list(map(serialize_verdict, monitor.verdicts()))
    scores.add(monitor.observe(pl.read_parquet(_RELEASE_DIRECTORY / "further.parquet")))
    "".join(
        html_report.render_report(monitor.incidents(), monitor.hosts(), monitor.traces, scores, monitor.knowledge)
    ).encode()
    for verdict in monitor.verdicts()[-1:]:
        monitor.withdraw(verdict.id)
    for incident in monitor.incidents():
        json.dumps(serialize_incident(incident, monitor.knowledge), allow_nan=False)
        monitor.verdict_on(incident, anomalous=incident.host == "web")
    monitor.hosts(), monitor.worth_a_look()
    monitor.save(path.with_name("saved"))


@cache
def _load_incident_seed() -> bytes:
    with TemporaryDirectory() as directory:
        (path := Path(directory, "state")).write_bytes(_load_state())
        engine = oddhost.Monitor.load(path).engine
    return dump_incident(engine.get_incident_records(engine.host_names[0])[0])


def exercise_incident(path: Path) -> None:
    """Use an incident as the console uses one from its database."""
    record = load_incident(path.read_bytes(), "the incident")
    (incident,) = Engine().to_incidents("web", [record])
    html_report.build_incident_card(incident, record.get_traces(), Knowledge(), UTC)
    compute_similarity(record.sample, load_incident(_load_incident_seed(), "the seed").sample)
    record.times_us[0]


def _resolve_all_series(samples: SampleBatch) -> None:
    for row in range(len(samples.keys)):
        samples.resolve_series(row)


def read_remote_write(path: Path) -> None:
    """Decode the input as a body and, since Snappy rejects almost every mutation, as a message to be compressed."""
    decoder, message = RemoteWriteDecoder("instance", ["app_*"], 1 << 24), path.read_bytes()
    try:
        _resolve_all_series(decoder.decode(message))
    except OddhostError:
        _resolve_all_series(decoder.decode(bytes(cramjam.snappy.compress_raw(message))))


def _make_seed_loader(name: str) -> Callable[[], bytes]:
    return cache(lambda: lzma.decompress((_TESTS_DIRECTORY / f"{name}.xz").read_bytes()))


def _make_write_request() -> bytes:
    names = ("node_cpu_seconds_total", "node_load1", "node_network_receive_bytes_total", "app_requests_total")
    labels = {"instance": "web:9100", "job": "node", "mode": "idle", "device": "eth0"}
    return encode_write_request(({"__name__": name, **labels}, 1.7e9, 1.5) for name in names)


_load_otlp_json, _load_state = _make_seed_loader("fuzz/seeds/otlp.json"), _make_seed_loader("releases/0.1.0/state")
PARSERS = {
    "sar": FuzzTarget(_make_seed_loader("fuzz/seeds/sar"), mutate_text, read_file),
    "sadf-d": FuzzTarget(_make_seed_loader("fuzz/seeds/sadf-d"), mutate_text, read_file),
    "sadf-dh": FuzzTarget(_make_seed_loader("fuzz/seeds/sadf-dh"), mutate_text, read_file),
    "sadf-j": FuzzTarget(_make_seed_loader("fuzz/seeds/sadf-j"), mutate_json_or_text, read_file),
    "remote-write": FuzzTarget(_make_write_request, overwrite_byte, read_remote_write),
    "otlp": FuzzTarget(
        cache(lambda: convert_json_to_protobuf(_load_otlp_json())),
        overwrite_byte,
        lambda path: _resolve_all_series(decode_otlp(path.read_bytes()).samples),
    ),
    "otlp-gzip": FuzzTarget(
        cache(lambda: gzip.compress(convert_json_to_protobuf(_load_otlp_json()), mtime=0)),
        overwrite_byte,
        lambda path: _resolve_all_series(decode_otlp(decompress_gzip(path.read_bytes(), 1 << 24)).samples),
    ),
    "otlp-json": FuzzTarget(
        _load_otlp_json,
        mutate_json_or_text,
        lambda path: _resolve_all_series(decode_otlp(convert_json_to_protobuf(path.read_bytes())).samples),
    ),
    "state": FuzzTarget(_load_state, mutate_state, exercise_state),
    "incident": FuzzTarget(_load_incident_seed, mutate_blob, exercise_incident),
}


def make_input(parser: str, seed: int, index: int) -> bytes:
    """Return a deterministic mutation of the parser's valid input."""
    target, rng = PARSERS[parser], Random(f"{parser} {seed} {index}")
    data = target.load_valid_input()
    for _ in range(rng.choice([1, 1, 2, 3])):
        data = target.mutate(data, rng)
    return data


def _serve_requests(pipe: Connection, path: Path) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    while True:
        parser, data = pipe.recv()
        path.write_bytes(data)
        try:
            PARSERS[parser].parse(path)
            pipe.send(ACCEPTED)
        except OddhostError:
            pipe.send(REJECTED)
        except BaseException as error:  # a panic in Polars does not derive from Exception
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "oddhost" in frame.filename]
            location = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "the fuzzer"
            pipe.send(f"{type(error).__name__} at {location}: {str(error)[:100]!a}")


class FuzzWorker:
    """Parses inputs in a subprocess with resource limits, which is restarted if it crashes or hangs."""

    def __init__(self) -> None:
        self._temp_directory = TemporaryDirectory()
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        input_path = Path(self._temp_directory.name, "input")
        self._process = context.Process(target=_serve_requests, args=(child_pipe, input_path), daemon=True)
        self._process.start()
        child_pipe.close()
        self._compiled_parsers: set[str] = set()

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def close(self) -> None:
        self._stop()
        self._temp_directory.cleanup()

    def run_input(self, parser: str, data: bytes) -> str:
        """Return ACCEPTED, REJECTED, or a description of the failure."""
        if parser not in self._compiled_parsers:
            outcome = self._send_request(parser, PARSERS[parser].load_valid_input(), _COMPILE_TIMEOUT_SECONDS)
            if outcome != ACCEPTED:
                raise RuntimeError(f"the valid input of {parser} was not accepted: {outcome}")
            self._compiled_parsers.add(parser)
        return self._send_request(parser, data, TIMEOUT_SECONDS)

    def _send_request(self, parser: str, data: bytes, timeout_seconds: float) -> str:
        self._pipe.send((parser, data))
        try:
            if self._pipe.poll(timeout_seconds):
                return str(self._pipe.recv())
            outcome = "hang"
        except (EOFError, ConnectionError):
            outcome = "crash"
        self._stop()
        self._start()
        return outcome


def main() -> None:
    argument_parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    argument_parser.add_argument("parsers", nargs="*", metavar="PARSER", help=", ".join(PARSERS))
    argument_parser.add_argument("--inputs", type=int, default=1000, help="number of inputs per parser")
    argument_parser.add_argument("--seed", type=int, default=0)
    argument_parser.add_argument("--keep", type=Path, help="a directory for the first input of each finding")
    options, worker, finding_count = argument_parser.parse_args(), FuzzWorker(), 0
    for parser in options.parsers or PARSERS:
        counts = Counter[str]()
        for index in range(options.inputs):
            outcome = worker.run_input(parser, data := make_input(parser, options.seed, index))
            counts[kind := outcome.partition(": ")[0]] += 1
            if counts[kind] == 1 and kind not in (ACCEPTED, REJECTED):
                finding_count += 1
                print(f"{parser}, input {index}: {outcome}", flush=True)
                if options.keep:
                    (options.keep / f"{parser}_{options.seed}_{index}.xz").write_bytes(lzma.compress(data))
        print(parser, dict(counts), flush=True)
    worker.close()
    raise SystemExit(finding_count > 0)


if __name__ == "__main__":
    main()
