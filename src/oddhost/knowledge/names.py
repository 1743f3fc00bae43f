"""Parsing of a metric name into words, and the vocabulary that the inference rules share."""

import re
from dataclasses import dataclass

from oddhost.knowledge.units import BYTES_PER_UNIT, SECONDS_PER_UNIT


def make_word_set(words: str) -> frozenset[str]:
    """Split `words` at white space."""
    return frozenset(words.split())


PERCENT_WORDS = make_word_set("pct percent percentage perc pused pfree pavailable")
FRACTION_WORDS = make_word_set("ratio fraction")
UTILIZATION_WORDS = make_word_set("util utilization utilisation")
USAGE_WORDS = make_word_set("used usage pused")
HEADROOM_WORDS = make_word_set("free freeable avail available idle remaining usable unused left pfree pavailable")
SWAP_WORDS = make_word_set("swap swp")
CACHE_WORDS = make_word_set("cache cached buffer buffers buffered")
TRANSFER_WORDS = make_word_set("read reads write writes written io diskio iops ops tps throughput in out")
PROCESS_WORDS = make_word_set("process proc procstat container docker pod jvm go heap rss resident")
ERROR_WORDS = make_word_set(
    "err errs error errors fail fails failed failure failures drop drops dropped discards discarded loss lost timeout "
    "timeouts retrans retransmits retransmissions oom exceptions rejected refused deadlocks 5xx"
)
UNIT_BY_WORD = {
    **dict.fromkeys(PERCENT_WORDS, "%"),
    **dict.fromkeys(["byte", "bytes", "octets"], "B"),
    **dict.fromkeys(["kb", "kib", "kbytes", "kilobytes"], "KB"),
    **dict.fromkeys(["mb", "mib", "mbytes", "megabytes"], "MB"),
    **dict.fromkeys(["gb", "gib", "gigabytes"], "GB"),
    **dict.fromkeys(["ms", "msec", "millis", "milliseconds"], "ms"),
    **dict.fromkeys(["usec", "micros", "microseconds"], "µs"),
    **dict.fromkeys(["nanos", "nanoseconds"], "ns"),
    **dict.fromkeys(["sec", "secs", "seconds"], "s"),
}
WORDS_BY_SUBSYSTEM = {
    "cpu": make_word_set("cpu cpus vcpu processor loadavg ldavg runq steal"),
    "memory": make_word_set("mem memory ram swap swp rss heap oom vmem pagefile"),
    "disk": make_word_set("disk disks diskio fs filesystem iops inode inodes blkio storage ebs"),
    "network": make_word_set("net network netstat rx tx tcp udp icmp eth nic packet packets pkts sock socket sockets"),
}

_CROSS_SUBSYSTEM_WORDS = make_word_set("context ctx ctxt cswch interrupts intr")
_LOAD_AVERAGE_WORDS = make_word_set(
    "load avg average system sys node host os m min minute one five fifteen shortterm midterm longterm norm"
)
_VOLUME_WORDS = make_word_set("partition volume space")
_AMOUNT_WORDS = USAGE_WORDS | HEADROOM_WORDS | UTILIZATION_WORDS | {"total", *UNIT_BY_WORD}
_RATE_WORDS = make_word_set("rate irate ps persec tps iops rps qps pps bps kbps mbps gbps")
# Telegraf's `cpu_usage_user` is a percentage without saying so.
_CPU_MODE_WORDS = make_word_set("user idle iowait steal nice irq softirq guest busy")

_JOINED_PREFIX = re.compile(
    r"\b(mem|swap|cpu|disk|net|rx|tx)(?=free|avail|used|usage|total|util|idle|err|drop|bytes|in\b|out\b)"
)
_PER_SECOND = re.compile(r"(?:/|[_ .]per[_ .]?)s(?:ec(?:ond)?)?\b|(?<=[kmg]b)_?s(?:ec)?$|(?<=bytes)_s(?:ec)?$", re.I)
# Labels, a range, or a path in brackets may hold any word. What follows the path's comma is a mode, as in Zabbix.
_QUALIFIER = re.compile(r"\{.*\}|\[[^\]]*=.*\]|\[\d+[smh]\]|\[/[^\],]*")
_STATE_LABEL = re.compile(r'(?<![a-z])(?:mode|state|type|status|code|result|outcome)="?(\w+)', re.I)
_HTTP_STATUS = re.compile(r"(?<![\w-])([1-5])(?:\d\d|xx)\b")
_SECONDS_SUFFIX = re.compile(r"(?:[\[(]s[\])]|(?:latency|duration|time|lag|delay)_s)$", re.I)
# The number of observations of a histogram, whatever it observes.
_OBSERVATION_COUNT = re.compile(
    r"(?:[_.](?:duration|latency|time|size|(?:milli|micro)?seconds|ms|bytes))*"
    r"[_.](?:duration|latency|(?:milli|micro)?seconds|bytes)[_.]count\b"
)
# OpenTelemetry's utilizations and Metricbeat's percentages run from 0 to 1.
_FRACTION_CONVENTION = re.compile(r"(?:system|process|jvm|docker|kubernetes)\.[a-z_.]*(?:utilization|\.pct)\b")


@dataclass(frozen=True)
class ParsedName:
    """What the words of a metric name state.

    Attributes
    ----------
    text : str
        The name as it was given.
    words : list of str
        The lower-case words, without labels and paths.
    word_set : frozenset of str
        Those words, and the values of labels such as `mode` and `status`.
    subsystem : str or None
        As in `MetricMetadata`.
    unit : str
        The unit, without any `/s`.
    is_rate, is_per_second : bool
        Whether the metric is a rate, and whether that is known to be per second. An error rate may be a fraction.
    full_scale : float or None
        100 for a percentage, 1 for a fraction, and None for any other metric.
    """

    text: str
    words: list[str]
    word_set: frozenset[str]
    subsystem: str | None
    unit: str
    is_rate: bool
    is_per_second: bool
    full_scale: float | None

    def has_any(self, words: frozenset[str] | str) -> bool:
        """Return whether the name has one of `words`, which a string separates by spaces."""
        return not self.word_set.isdisjoint(words.split() if isinstance(words, str) else words)

    @property
    def has_byte_unit(self) -> bool:
        """Whether `unit` is a multiple of a byte."""
        return self.unit in BYTES_PER_UNIT

    @property
    def has_time_unit(self) -> bool:
        """Whether `unit` is a multiple of a second."""
        return self.unit in SECONDS_PER_UNIT

    @property
    def is_load_average(self) -> bool:
        """Whether the metric is the length of the run queue. A `load` with no qualifier may be any load."""
        if self.text.lower() == "load":
            return False
        is_qualified = self.word_set <= _LOAD_AVERAGE_WORDS or (self.has_any("avg average") and self.subsystem == "cpu")
        return self.has_any("loadavg ldavg runq") or (self.has_any("load") and is_qualified and not self.full_scale)


def parse_name(name: str) -> ParsedName:
    """Parse a metric name in snake case, camel case, dotted or plain words, with optional labels and unit."""
    base_name, rate_suffix_count = _PER_SECOND.subn(" ", _QUALIFIER.sub(" ", name).strip())
    is_fraction = _FRACTION_CONVENTION.match(base_name) is not None
    base_name = _OBSERVATION_COUNT.sub(
        " count", base_name.removesuffix(".pct") + " ratio" if is_fraction else base_name
    )
    words = _split_words(base_name)
    word_set = frozenset(words + _split_words(" ".join(_STATE_LABEL.findall(name))))
    subsystem = _infer_subsystem(words, word_set)
    default_unit = "s" if _SECONDS_SUFFIX.search(base_name) else ""
    unit = next((UNIT_BY_WORD[word] for word in reversed(words) if word in UNIT_BY_WORD), default_unit)
    is_rate = bool(rate_suffix_count or word_set & _RATE_WORDS)
    is_per_second = is_rate and unit != "%" and (bool(rate_suffix_count or unit) or "rate" not in word_set)
    is_cpu_mode = "cpu" in word_set and "usage" in word_set and (word_set & _CPU_MODE_WORDS or words[-1:] == ["system"])
    is_percentage = unit == "%" or (not unit and not is_rate and (is_cpu_mode or word_set & UTILIZATION_WORDS))
    full_scale = 1.0 if word_set & FRACTION_WORDS and not unit else 100.0 if is_percentage else None
    return ParsedName(name, words, word_set, subsystem, unit, is_rate, is_per_second, full_scale)


def _split_words(name: str) -> list[str]:
    """Split `name` at punctuation, digits and capitals: "MemFree_kB" gives mem, free, kb. Status 503 gives 5xx."""
    text = re.sub(r"(?<![A-Za-z])([kKMG])i?B", lambda unit: unit[0].lower(), name.replace("%", " pct "))
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|_", " ", text).lower()
    text = _JOINED_PREFIX.sub(r"\1 ", re.sub(r"\bio wait", "iowait", text))
    if re.search(r"http|status|code|request|response|^[\d ]+$", text):
        text = _HTTP_STATUS.sub(r"\1xx", text)
    return re.findall(r"[1-5]xx|\bp(?:50|75|9\d+)\b|[a-z]+", text)


def _infer_subsystem(words: list[str], word_set: frozenset[str]) -> str | None:
    if word_set & _CROSS_SUBSYSTEM_WORDS:
        return None
    if "iowait" in word_set:
        return "disk"
    for word in words:
        for subsystem, subsystem_words in WORDS_BY_SUBSYSTEM.items():
            if word in subsystem_words:
                return subsystem
    if "load" in word_set and word_set <= _LOAD_AVERAGE_WORDS:
        return "cpu"
    # A partition may be Kafka's and a volume a trade's, so these need a word of amount and no other word.
    is_volume = word_set & _VOLUME_WORDS and word_set & _AMOUNT_WORDS and word_set <= _VOLUME_WORDS | _AMOUNT_WORDS
    return "disk" if is_volume or "io" in word_set else None
