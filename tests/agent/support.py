"""Helpers for the agent's tests."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

from oddhost.agent.record import AgentRecord
from tests.servers import run_process, wait_until

START = datetime(2026, 3, 2, tzinfo=UTC)


def make_record(index, **metrics):
    return AgentRecord(START + timedelta(seconds=10 * index), "web-1", {"cpu.%user": float(index), **metrics})


@contextmanager
def start_agent(*arguments, python=(sys.executable,), **environment):
    """Run a real agent at one record a second. It queries no libvirt unless `arguments` name one."""
    command = [*python, "-m", "oddhost", "agent", "--interval", 1, "--libvirt", "none", *arguments]
    with run_process(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        yield process


def wait_for_exit(process, expected_status=0):
    """Check the exit status of `process`, and return its stderr."""
    stderr = process.communicate(timeout=60)[1]
    assert process.returncode == expected_status, stderr
    return stderr


def wait_for_lines(path, line_count):
    wait_until(lambda: path.read_text().count("\n") >= line_count, ignored_exceptions=FileNotFoundError)


def install_stub_programs(directory, **scripts):
    """Write shell scripts to `directory`, and return a PATH on which they come first."""
    for name, script in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    return f"{directory}{os.pathsep}{os.environ['PATH']}"


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond the offset `max_bytes` fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with patch("sys.dont_write_bytecode", True):  # Python 3.11 would cache bytecode that the limit truncated.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
