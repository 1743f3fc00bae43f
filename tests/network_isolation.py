"""Runs Ray's tests in their own network and PID namespaces: only loopback exists, and no process outlives them."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

import pytest

from tests.support import skip_missing_dependency

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 600
OUTPUT_TAIL_LINES = 30


def build_isolated_command(*command):
    user_options = [] if os.geteuid() == 0 else ["--map-current-user", "--keep-caps"]
    unshare = ["unshare", *user_options, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*unshare, "sh", "-c", 'ip link set lo up && "$@"', "sh", *map(str, command)]


def run_isolated_tests(path):
    """Run the test module at `path`, which pytest does not collect itself, and report each failed test separately."""
    __tracebackhide__ = True
    require_isolated_ray()
    with TemporaryDirectory() as directory:
        report_path, log_path = Path(directory, "report.xml"), Path(directory, "output.log")
        options = ["-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report_path}"]
        command = build_isolated_command(sys.executable, "-m", "pytest", *options, path)
        with log_path.open("wb") as log:
            try:
                status = subprocess.call(command, cwd=ROOT, stdout=log, stderr=log, timeout=TIMEOUT_SECONDS)
                outcome = f"exited with status {status}"
            except subprocess.TimeoutExpired:
                status, outcome = None, f"timed out after {TIMEOUT_SECONDS} s"
        if status == 0:
            return
        # Without a report, the end of the output names the test that was running.
        log_tail = "\n".join(log_path.read_text(errors="backslashreplace").splitlines()[-OUTPUT_TAIL_LINES:])
        details = (report_path.exists() and format_failures(report_path)) or log_tail
    pytest.fail(f"{Path(path).name} {outcome}\n{details}", pytrace=False)


def require_isolated_ray():
    if not find_spec("ray"):
        skip_missing_dependency("Ray is not installed")
    for program in ("unshare", "ip"):
        if not shutil.which(program):
            skip_missing_dependency(f"{program} is not installed")
    probe = subprocess.run(build_isolated_command("true"), capture_output=True, text=True)
    if probe.returncode:
        skip_missing_dependency(f"cannot create namespaces: {probe.stderr.strip()}")


def format_failures(report_path):
    """Return the names of the failed tests in a JUnit XML report, followed by the traceback of each."""
    failures = [
        (case.get("name"), element.text)
        for case in ElementTree.parse(report_path).iter("testcase")
        for element in case
        if element.tag in ("failure", "error")
    ]
    names = [f"FAILED {name}" for name, _ in failures]
    return "\n".join([*names, *(f"\n--- {name} ---\n{traceback}" for name, traceback in failures)])
