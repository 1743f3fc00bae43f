"""The agent's main loop: it connects the collectors to the file recorder and the sender, and handles shutdown."""

import os
import select
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice

from oddhost.agent.client import RecordsClient
from oddhost.agent.log import LogFunction
from oddhost.agent.perf import PerfCollector
from oddhost.agent.record import AgentRecord
from oddhost.agent.recorder import FileRecorder
from oddhost.agent.sar import check_sar_installed, iter_samples
from oddhost.agent.sender import BackgroundSender
from oddhost.agent.settings import AgentSettings
from oddhost.agent.spool import Spool, get_default_spool_path
from oddhost.agent.virsh import VmCollector
from oddhost.core.errors import OddhostError
from oddhost.core.text import format_count, format_duration
from oddhost.knowledge import compile_name_pattern

# Each container or VM adds such an interface under a new name, which would soon exhaust `max_metrics`.
_ALWAYS_IGNORED_PATTERNS = ("net[veth*", "net[cali*", "net[lxc*", "net[vnet*", "net[tap*", "net[br-*")
_MAX_HOST_LENGTH = 512
_DRAIN_TIMEOUT_SECONDS = 30
_DRAIN_TIMEOUT_AFTER_SIGNAL_SECONDS = 3


def run_agent(settings: AgentSettings, log: LogFunction) -> None:
    """Collect and output records until `settings.count` is reached or SIGTERM or SIGINT arrives."""
    host = socket.gethostname() if settings.host is None else settings.host.strip()
    if not (0 < len(host) <= _MAX_HOST_LENGTH and host.isprintable()):
        raise OddhostError(f"--host must be 1 to {_MAX_HOST_LENGTH} printable characters, got {host!r:.80}")
    check_sar_installed()
    with _catch_stop_signals() as stop_fd, ExitStack() as stack:
        sinks: list[BackgroundSender | FileRecorder] = []
        if settings.server is not None:
            sinks.append(stack.enter_context(_open_sender(settings.server, settings, stop_fd, log)))
        if settings.record:
            sinks.append(stack.enter_context(closing(FileRecorder(settings.record))))
        destinations = " and ".join(map(str, filter(None, (settings.record, settings.server))))
        log(f"Collecting the metrics of {host} every {format_duration(settings.interval)}, for {destinations}.")
        records = stack.enter_context(_start_collectors(settings, host, stop_fd, log))
        for record in islice(records, settings.count):
            for sink in sinks:
                sink.add_record(record)


@contextmanager
def _start_collectors(
    settings: AgentSettings, host: str, stop_fd: int, log: LogFunction
) -> Iterator[Iterator[AgentRecord]]:
    """Start the collectors, and yield an iterator of records: one for each sample of sar."""
    ignored_patterns = [compile_name_pattern(pattern) for pattern in (*_ALWAYS_IGNORED_PATTERNS, *settings.ignore)]
    optional_collectors: list[Callable[[], dict[str, float]]] = []

    def complete_metrics(metrics: dict[str, float]) -> dict[str, float]:
        for collect_metrics in optional_collectors:
            metrics |= collect_metrics()
        kept_metrics = {
            name: value for name, value in metrics.items() if not any(regex.match(name) for regex in ignored_patterns)
        }
        if not kept_metrics:
            raise OddhostError(f"--ignore leaves no metrics; the patterns are {settings.ignore}")
        return kept_metrics

    with ExitStack() as stack:
        if settings.perf:
            perf_collector = stack.enter_context(closing(PerfCollector(settings.interval, log)))
            optional_collectors.append(perf_collector.collect_metrics)
        if settings.libvirt != "none":
            optional_collectors.append(VmCollector(settings.libvirt, settings.interval, log).collect_metrics)
        samples = stack.enter_context(closing(iter_samples(settings.interval, stop_fd)))
        yield (AgentRecord(end, host, complete_metrics(metrics)) for end, metrics in samples)


@contextmanager
def _open_sender(url: str, settings: AgentSettings, stop_fd: int, log: LogFunction) -> Iterator[BackgroundSender]:
    """Yield a running sender, and try to drain its spool on exit. Undelivered records fail a run with `--count`."""
    client = RecordsClient(url, settings.token_file, settings.ca_file)
    with closing(Spool(settings.spool or get_default_spool_path(), settings.spool_mb * 1_000_000, log)) as spool:
        sender = BackgroundSender(spool, client, log)
        yield sender
        for elapsed_seconds in range(1, _DRAIN_TIMEOUT_SECONDS + 1):
            if sender.stop(timeout_seconds=1):
                break
            if _is_stop_requested(stop_fd) and elapsed_seconds >= _DRAIN_TIMEOUT_AFTER_SIGNAL_SECONDS:
                break
        if len(spool):
            message = f"{format_count(len(spool), 'record')} not delivered; the next run sends them from {spool.path}"
            if not _is_stop_requested(stop_fd):
                raise OddhostError(message)
            log(f"warning: {message}")


@contextmanager
def _catch_stop_signals() -> Iterator[int]:
    """Yield a file descriptor that becomes readable at SIGTERM or SIGINT, so that neither interrupts a write."""
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)
    previous_wakeup_fd = signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
    previous_handlers = {number: signal.signal(number, lambda *_: None) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield read_fd
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(previous_wakeup_fd)
        os.close(read_fd)
        os.close(write_fd)


def _is_stop_requested(stop_fd: int) -> bool:
    return bool(select.select([stop_fd], [], [], 0)[0])
