"""Record one campaign: run the workload and the agent, and inject the scheduled faults."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from oddhost.core.errors import OddhostError
from oddhost.papers.faults.campaign import ScheduledInjection, run_schedule
from oddhost.papers.faults.injection import Injection
from oddhost.papers.faults.labels import LabelWriter
from oddhost.papers.faults.processes import read_exit_reason, spawn_child

HOST_NAME = "experiment"
METRICS_FILE, LABELS_FILE = "metrics.jsonl", "labels.csv"
WARM_UP_SECONDS = 301  # until every detector produces scores

_WORKLOAD_MODULE = "oddhost.papers.experiment.workload"
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Campaign:
    """A schedule of faults under a workload.

    Attributes
    ----------
    seed : int
        The seed of the workload.
    steps : sequence of ScheduledInjection
        The faults.
    cooldown_seconds : int
        The recorded time after the last fault.
    baseline_seconds : int, default=330
        The recorded time before the first fault.
    workload_lead_seconds : int, default=60
        How long the workload runs before recording starts. Closed connections stay in TIME_WAIT for a minute, so their
        count rises until then.
    """

    seed: int
    steps: Sequence[ScheduledInjection]
    cooldown_seconds: int
    baseline_seconds: int = WARM_UP_SECONDS + 29
    workload_lead_seconds: int = 60

    @property
    def seconds(self) -> float:
        """The time that `record` takes."""
        return self.workload_lead_seconds + self.baseline_seconds + self.steps[-1].end_seconds + self.cooldown_seconds

    def record(self, directory: Path, on_injection: Callable[[Injection], None]) -> None:
        """Record into `directory`, which appears only when complete. `on_injection` is called before each fault."""
        temporary_directory = directory.with_name(f".{directory.name}-unfinished")
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir(parents=True)
        try:
            self._run_processes(temporary_directory, on_injection)
            temporary_directory.rename(directory)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)

    def _run_processes(self, directory: Path, on_injection: Callable[[Injection], None]) -> None:
        label_writer, metrics_path = LabelWriter(directory / LABELS_FILE, HOST_NAME), directory / METRICS_FILE
        disk_directory = self.steps[0].injection.parameters.disk_directory
        with spawn_child(_WORKLOAD_MODULE, self.seed, disk_directory) as workload:
            time.sleep(self.workload_lead_seconds)
            agent_options = ("--record", metrics_path, "--interval", 1, "--host", HOST_NAME)
            with spawn_child("oddhost", "agent", *agent_options) as agent:

                def check_processes() -> None:
                    for name, process in (("workload", workload), ("agent", agent)):
                        if process.poll() is not None:
                            raise OddhostError(f"the {name} has stopped: {read_exit_reason(process)}")

                def inject_faults(injection: Injection) -> None:
                    check_processes()
                    on_injection(injection)
                    injection.run(label_writer.write_injection)

                _wait_for_next_record(metrics_path, check_processes)
                time.sleep(self.baseline_seconds)
                # A fault that is aligned with the sampling interval covers whole records, so no label is partly true.
                _wait_for_next_record(metrics_path, check_processes)
                run_schedule(self.steps, inject_faults)
                time.sleep(self.cooldown_seconds)
                check_processes()
                agent.terminate()
                agent.wait()


def _wait_for_next_record(path: Path, check_processes: Callable[[], None]) -> None:
    def get_size() -> int:
        return path.stat().st_size if path.exists() else 0

    initial_size = get_size()
    while get_size() == initial_size:
        check_processes()
        time.sleep(_POLL_SECONDS)
