"""Inject one fault, or two concurrently, and report the time range."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from oddhost.core.errors import OddhostError
from oddhost.papers.faults.catalogue import Fault
from oddhost.papers.faults.parameters import FaultParameters, get_disk_budget
from oddhost.papers.faults.processes import read_exit_reason, spawn_child
from oddhost.papers.faults.stressors import WORKING_FILE_BYTES, open_unnamed_file

MAX_SECONDS = 3_600
WORKER_MODULE = "oddhost.papers.faults.worker"


@dataclass(frozen=True)
class Injection:
    """One fault, or two different faults that run concurrently, with their intensity and duration."""

    faults: tuple[Fault, ...]
    parameters: FaultParameters

    def __post_init__(self) -> None:
        if not 0.01 <= self.parameters.intensity <= 1:
            raise OddhostError(f"intensity must be from 0.01 to 1, got {self.parameters.intensity:g}")
        if not 1 <= self.parameters.seconds <= MAX_SECONDS:
            raise OddhostError(f"seconds must be from 1 to {MAX_SECONDS:,}, got {self.parameters.seconds:g}")
        if not 1 <= len(set(self.faults)) == len(self.faults) <= 2:
            names = [fault.name for fault in self.faults]
            raise OddhostError(f"expected one fault, or two different faults, got {names}")

    def __str__(self) -> str:
        names = " and ".join(fault.name for fault in self.faults)
        return f"{names} at intensity {self.parameters.intensity:g} for {self.parameters.seconds:g} s"

    def check_requirements(self) -> None:
        """Raise `OddhostError` if the platform, the installed programs or the disk do not support this injection."""
        if sys.platform != "linux":
            raise OddhostError(f"faults can be injected only on Linux, not on {sys.platform}")
        for fault in self.faults:
            if fault.required_program and not shutil.which(fault.required_program):
                raise OddhostError(f"{fault.name} needs the program {fault.required_program}: install it")
        if any(fault.type == "disk" for fault in self.faults):
            _check_disk_directory(self.parameters.disk_directory)

    def run(self, on_end: Callable[["Injection", datetime, datetime], None]) -> None:
        """Cause the faults, and block until they end.

        `on_end` receives this injection and its actual start and end, also after an interruption. It is not called if
        a worker fails.
        """
        parameters, start, has_failed = self.parameters, datetime.now(UTC), False
        deadline = time.monotonic() + parameters.seconds
        try:
            with ExitStack() as stack:
                arguments = (parameters.intensity, deadline, parameters.disk_directory.absolute())
                workers = [
                    stack.enter_context(spawn_child(WORKER_MODULE, fault.name, *arguments)) for fault in self.faults
                ]
                for fault, worker in zip(self.faults, workers, strict=True):
                    with suppress(subprocess.TimeoutExpired):
                        if has_failed := worker.wait(deadline - time.monotonic()) not in (0, -signal.SIGALRM):
                            raise OddhostError(f"{fault.name} failed, so it has no label: {read_exit_reason(worker)}")
        finally:
            if not has_failed:
                on_end(self, start, min(datetime.now(UTC), start + timedelta(seconds=parameters.seconds)))


def _check_disk_directory(directory: Path) -> None:
    remedy = "pass a directory on a local disk with --folder"
    try:
        os.close(open_unnamed_file(directory, os.O_DIRECT))
    except OSError as error:
        raise OddhostError(f"{directory}: {error.strerror}; {remedy}") from None
    command = ["stat", "--file-system", "--format=%T", "--", str(directory)]
    file_system = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if file_system in ("tmpfs", "ramfs"):
        raise OddhostError(f"{directory} is on {file_system}, an in-memory file system; {remedy}")
    if get_disk_budget(directory) < WORKING_FILE_BYTES:
        raise OddhostError(f"the file system of {directory} is too full for a disk fault")
