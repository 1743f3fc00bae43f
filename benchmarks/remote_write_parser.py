"""Time the compiled remote-write parser against the protobuf library: one thread, process CPU time.

    python -m benchmarks.remote_write_parser

Both produce what ingestion needs from a decompressed request: arrays with a series key, a time and a value for each
sample. The last column is the library's parsing alone, which leaves the samples in its own objects.
"""

import time
import timeit
from collections.abc import Callable

import numpy as np

from oddhost.sources.prometheus.wire import parse_samples
from tests.sources.prometheus.write_requests import WriteRequest, encode_write_request

SERIES_COUNTS = (500, 2_000, 10_000)  # 2,000 is the default of Prometheus's max_samples_per_send
REPEAT_COUNT = 30


def generate_message(series_count: int) -> bytes:
    """Generate a WriteRequest whose series have five labels and one sample each."""
    label_sets = (
        {
            "__name__": "node_cpu_seconds_total",
            "instance": f"web-{index // 64}:9100",
            "job": "node",
            "cpu": str(index // 4 % 16),
            "mode": ("user", "system", "iowait", "idle")[index % 4],
        }
        for index in range(series_count)
    )
    return encode_write_request((labels, 1.8e9, index / 7) for index, labels in enumerate(label_sets))


def parse_with_protobuf(message: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the keys, times and values of the samples, as `parse_samples` does."""
    keys, times_ms, values = [], [], []
    for series in WriteRequest.FromString(message).timeseries:
        key = hash(tuple([(label.name, label.value) for label in series.labels]))
        for sample in series.samples:
            keys.append(key)
            times_ms.append(sample.timestamp)
            values.append(sample.value)
    return np.array(keys), np.array(times_ms), np.array(values)


def measure_seconds(parse: Callable[[bytes], object], message: bytes) -> float:
    """Return the CPU time of the fastest run."""
    return min(timeit.repeat(lambda: parse(message), timer=time.process_time, repeat=REPEAT_COUNT, number=1))


def main() -> None:
    print("| Series | oddhost | protobuf | Speedup | oddhost, samples/s | protobuf, samples/s | protobuf, parse only |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for series_count in SERIES_COUNTS:
        message = generate_message(series_count)
        samples = parse_samples(message)
        keys, times_ms, values = parse_with_protobuf(message)
        assert len(set(samples.keys)) == len(set(keys)) == series_count
        assert np.array_equal(samples.times_ms, times_ms)
        assert np.array_equal(samples.values, values)
        oddhost_seconds, protobuf_seconds, parsing_seconds = (
            measure_seconds(parse, message) for parse in (parse_samples, parse_with_protobuf, WriteRequest.FromString)
        )
        cells = [
            f"{series_count:,}",
            f"{1000 * oddhost_seconds:.2f} ms",
            f"{1000 * protobuf_seconds:.2f} ms",
            f"{protobuf_seconds / oddhost_seconds:.0f}x",
            f"{series_count / oddhost_seconds:,.0f}",
            f"{series_count / protobuf_seconds:,.0f}",
            f"{1000 * parsing_seconds:.2f} ms",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
