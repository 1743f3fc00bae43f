"""A cheap substitute for Prometheus with a fleet of node_exporters: request bodies are built once, then patched."""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor

import cramjam
import numpy as np

from oddhost.sources.prometheus.preset import NODE_EXPORTER_RULES
from oddhost.sources.series import RuleIndex

SERIES_PER_HOST = 250
INTERVAL_MS = 15_000
SHARD_COUNT = 5
HOSTS_PER_REQUEST = 40
FAULTY_HOST_STRIDE = 200
FIRST_FAULT_SCRAPE = 124
FAULT_LENGTH_SCRAPES = 12
FAULT_PERIOD_SCRAPES = 40
SAMPLE_BYTES = 18


def iter_node_series():
    """Yield each series' name, labels, typical value or rate, relative noise, and whether it is a counter."""
    modes = {"idle": 0.7, "user": 0.2, "system": 0.06, "iowait": 0.02, "softirq": 0.01, "nice": 0, "irq": 0, "steal": 0}
    for cpu in range(8):
        for mode, fraction in modes.items():
            yield "cpu_seconds_total", {"cpu": str(cpu), "mode": mode}, fraction, 0.1, True
    disk = {"reads_completed": 40, "writes_completed": 120, "read_bytes": 2e6, "written_bytes": 6e6}
    disk |= {"read_time_seconds": 0.03, "write_time_seconds": 0.2, "io_time_seconds": 0.1, "reads_merged": 2}
    disk |= {"writes_merged": 30, "io_time_weighted_seconds": 0.2, "discards_completed": 0, "flush_requests": 9}
    for device in ("nvme0n1", "nvme1n1"):
        yield from ((f"disk_{name}_total", {"device": device}, rate, 0.2, True) for name, rate in disk.items())
    network = {"bytes": 3e6, "packets": 4e3, "errs": 0, "drop": 0, "fifo": 0, "compressed": 0}
    for device in ("eth0", "eth1", "lo"):
        for direction in ("receive", "transmit"):
            for name, rate in network.items():
                yield f"network_{direction}_{name}_total", {"device": device}, rate, 0.15, True
    filesystem = {"size_bytes": 5e11, "free_bytes": 3e11, "avail_bytes": 2.8e11, "files": 3e7, "files_free": 2.9e7}
    for mount in (("/dev/md0", "ext4", "/"), ("/dev/md1", "xfs", "/srv"), ("tmpfs", "tmpfs", "/run")):
        labels = dict(zip(("device", "fstype", "mountpoint"), mount, strict=True))
        for name, size in filesystem.items():
            yield f"filesystem_{name}", labels, size, 1e-4 * ("free" in name), False
    gauges = {"load1": 2, "load5": 2, "load15": 2, "procs_running": 3, "procs_blocked": 0, "filefd_allocated": 4e3}
    yield from ((name, {}, level, 0.1, False) for name, level in (gauges | {"sockstat_TCP_inuse": 300}).items())
    for name, size in {"MemTotal": 6.4e10, "MemAvailable": 4e10, "SwapTotal": 8e9, "SwapFree": 8e9}.items():
        yield f"memory_{name}_bytes", {}, size, 0.005 * (name == "MemAvailable"), False
    counters = {"forks_total": 12, "context_switches_total": 2e4, "intr_total": 1e4, "netstat_Tcp_RetransSegs": 1}
    counters |= {f"pressure_{name}_waiting_seconds_total": 0.01 for name in ("cpu", "io", "memory")}
    counters |= {"vmstat_pgfault": 5e3, "vmstat_pgmajfault": 1, "vmstat_pswpin": 0, "vmstat_pswpout": 0}
    yield from ((name, {}, rate, 0.15, True) for name, rate in (counters | {"vmstat_oom_kill": 0}).items())
    for index in range(SERIES_PER_HOST):  # padding up to SERIES_PER_HOST
        yield "scrape_collector_duration_seconds", {"collector": f"collector{index}"}, 1e-3, 0.3, False


def format_host_name(index):
    return f"node-{index:05d}.example.org:9100"


def encode_field(field_number, content):
    """Encode a length-delimited protobuf field."""
    size, prefix = len(content), bytearray([field_number << 3 | 2])
    while size > 127:
        prefix.append(size & 127 | 128)
        size >>= 7
    return bytes([*prefix, size]) + content


def encode_labels(labels):
    return b"".join(
        encode_field(1, encode_field(1, name.encode()) + encode_field(2, value.encode()))
        for name, value in sorted(labels.items())
    )


class WriteRequestTemplate:
    """A WriteRequest whose samples all take SAMPLE_BYTES: a field header, a tagged double, and a tagged 6-byte time."""

    def __init__(self, encoded_label_sets, samples_per_series):
        samples = encode_field(2, b"\x09" + bytes(8) + b"\x10" + bytes(6)) * samples_per_series
        encoded_series = [encode_field(1, labels + samples) for labels in encoded_label_sets]
        self.data = np.frombuffer(bytearray(b"".join(encoded_series)), np.uint8)
        series_ends = np.cumsum([len(series) for series in encoded_series])
        sample_offsets = (series_ends[:, None] - SAMPLE_BYTES * np.arange(samples_per_series, 0, -1)).ravel()
        self.value_offsets = sample_offsets + 3
        self.time_offsets = sample_offsets + 10  # a time is written as one word, with the two bytes before it
        self.unaligned_words = np.ndarray(len(self.data) - 7, "<u8", self.data, strides=(1,))

    def render_body(self, times_ms, values):
        times = times_ms.ravel().astype(np.uint64)
        varints = sum((times >> 7 * index & 127) << 8 * index for index in range(6)) | 0x8080808080
        self.unaligned_words[self.time_offsets] = varints << 16 | 0x1000
        self.unaligned_words[self.value_offsets] = values.ravel().view(np.uint64)
        return bytes(cramjam.snappy.compress_raw(self.data))


class RemoteWriteSender:
    """As in Prometheus, each shard sends its own part of every host's series over its own connection."""

    def __init__(self, port, token, host_count, first_ms):
        self.host_count, self.first_ms = host_count, first_ms
        self.scrape_count = self.refusal_count = 0
        self.headers = {"Content-Type": "application/x-protobuf", "Content-Encoding": "snappy"}
        self.headers |= {"X-Prometheus-Remote-Write-Version": "0.1.0", "Authorization": f"Bearer {token}"}
        self.connections = [http.client.HTTPConnection("127.0.0.1", port, timeout=120) for _ in range(SHARD_COUNT)]
        names, label_sets, levels, noise, is_counter = zip(*list(iter_node_series())[:SERIES_PER_HOST], strict=True)
        self.series = [{"__name__": f"node_{name}", **labels} for name, labels in zip(names, label_sets, strict=True)]
        # Labels are sorted by name, so `instance` and `job` go between these prefixes and suffixes.
        self.label_prefixes = [
            encode_labels({name: value for name, value in labels.items() if name < "instance"})
            for labels in self.series
        ]
        self.label_suffixes = [
            encode_labels({name: value for name, value in labels.items() if name > "job"}) for labels in self.series
        ]
        self.rng, self.noise, self.is_counter = np.random.default_rng(0), np.array(noise), np.array(is_counter)
        self.levels = np.array(levels) * self.rng.uniform(0.7, 1.3, (host_count, 1))
        self.totals = self.levels * 1e6
        self.is_affected_by_fault = np.array(
            [labels.get("mode") == "user" or "load" in labels["__name__"] for labels in self.series]
        )
        self.offsets_ms = np.arange(host_count) * INTERVAL_MS // host_count
        self.host_groups = [
            slice(start, min(start + HOSTS_PER_REQUEST, host_count))
            for start in range(0, host_count, HOSTS_PER_REQUEST)
        ]
        self.templates_by_shard = [
            [self.create_template(group, range(shard, SERIES_PER_HOST, SHARD_COUNT), 1) for group in self.host_groups]
            for shard in range(SHARD_COUNT)
        ]

    @property
    def next_scrape_ms(self):
        return self.first_ms + self.scrape_count * INTERVAL_MS

    def create_template(self, host_slice, series_indices, samples_per_series):
        target_labels = (
            encode_labels({"instance": format_host_name(index), "job": "node"})
            for index in range(self.host_count)[host_slice]
        )
        label_sets = [
            self.label_prefixes[index] + target + self.label_suffixes[index]
            for target in target_labels
            for index in series_indices
        ]
        return WriteRequestTemplate(label_sets, samples_per_series)

    def generate_values(self, host_slice, scrapes):
        """Return values by scrape, host and series, and advance those hosts' counters."""
        levels = self.levels[host_slice]
        values = levels * np.abs(1 + self.noise * self.rng.standard_normal((len(scrapes), *levels.shape), "f4"))
        fault_phase = (scrapes - FIRST_FAULT_SCRAPE) % FAULT_PERIOD_SCRAPES
        is_fault_time = (scrapes >= FIRST_FAULT_SCRAPE) & (fault_phase < FAULT_LENGTH_SCRAPES)
        is_faulty_host = np.arange(self.host_count)[host_slice] % FAULTY_HOST_STRIDE == 0
        values[np.ix_(is_fault_time, is_faulty_host, self.is_affected_by_fault)] *= 10
        totals = self.totals[host_slice] + values.cumsum(axis=0) * (INTERVAL_MS / 1000)
        self.totals[host_slice] = totals[-1]
        return np.where(self.is_counter, totals, values)

    def post_body(self, shard, body):
        """Post a body, and repeat it for as long as the response is 503."""
        connection = self.connections[shard]
        while True:
            try:
                connection.request("POST", "/api/v1/write", body, self.headers)
                response = connection.getresponse()
            except ConnectionError:  # closed while idle; a second failure ends the run
                connection.close()
                connection.request("POST", "/api/v1/write", body, self.headers)
                response = connection.getresponse()
            text = response.read()
            if response.status == 204:
                return
            if response.status != 503:
                raise RuntimeError(f"{response.status}: {text[:200]!r}")
            self.refusal_count += 1
            time.sleep(0.25)

    def send_history(self, scrape_count):
        """Send one request for each host, with only the series that become metrics."""
        rules, scrapes = RuleIndex(NODE_EXPORTER_RULES), np.arange(scrape_count)
        indices = [index for index, labels in enumerate(self.series) if rules.get_mappings(labels["__name__"], labels)]
        for host in range(self.host_count):
            host_slice = slice(host, host + 1)
            times_ms = np.tile(self.first_ms + self.offsets_ms[host] + scrapes * INTERVAL_MS, len(indices))
            values = self.generate_values(host_slice, scrapes)[:, 0, indices].T
            self.post_body(0, self.create_template(host_slice, indices, scrape_count).render_body(times_ms, values))
        self.scrape_count = scrape_count

    def send_scrape(self):
        """Send one scrape of every host, each no earlier than its timestamp."""
        values = self.generate_values(slice(None), np.array([self.scrape_count]))[0]
        times_ms = self.next_scrape_ms + self.offsets_ms

        def send_shard(shard):
            for group, template in zip(self.host_groups, self.templates_by_shard[shard], strict=True):
                if (delay_seconds := times_ms[group][-1] / 1000 - time.time()) > 0:
                    time.sleep(delay_seconds)
                sample_times_ms = times_ms[group].repeat(SERIES_PER_HOST // SHARD_COUNT)
                self.post_body(shard, template.render_body(sample_times_ms, values[group, shard::SHARD_COUNT]))

        with ThreadPoolExecutor(SHARD_COUNT) as pool:
            list(pool.map(send_shard, range(SHARD_COUNT)))
        self.scrape_count += 1
