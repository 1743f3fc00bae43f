"""A short run of scripts/fuzz.py, and the inputs with which longer runs found a bug."""

import lzma
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from oddhost import Monitor
from scripts import fuzz
from tests.engine.synthetic import HOST_PROFILES, SyntheticHost, give_verdict

FINDINGS = sorted(Path(__file__).with_name("findings").glob("*.xz"))


@pytest.fixture(scope="module")
def worker():
    with closing(fuzz.FuzzWorker()) as worker:
        yield worker


@pytest.mark.parametrize("parser", fuzz.PARSERS)
def test_mutated_input_is_accepted_or_rejected(worker, parser):
    outcomes = Counter(worker.run_input(parser, fuzz.make_input(parser, 0, index)) for index in range(25))
    assert set(outcomes) <= {fuzz.ACCEPTED, fuzz.REJECTED}
    assert outcomes[fuzz.REJECTED]


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.stem)
def test_past_finding_is_rejected(worker, path):
    assert worker.run_input(path.name.partition("_")[0], lzma.decompress(path.read_bytes())) == fuzz.REJECTED


HEADER, ROW = b"# hostname;interval;timestamp;", b"web;1;2024-01-01 00:00:00 UTC;"
PATHOLOGICAL_INPUTS = {
    "activities": HEADER + b"CPU;%user;" * 30_000 + b"\n" + ROW + b"0;1.00;" * 30_000 + b"\n",
    "headers": b"".join(HEADER + b"proc/s;x%d\n" % index + ROW + b"1.00;2.00\n" for index in range(3_000)),
    "blank lines": b"\n" * 60_000 + b"x\n",
}


@pytest.mark.parametrize("name", PATHOLOGICAL_INPUTS)
def test_pathological_input_is_rejected_within_timeout(worker, name):
    assert worker.run_input("sadf-d", PATHOLOGICAL_INPUTS[name]) == fuzz.REJECTED


@pytest.mark.parametrize("factor", [0, 1e-300, 1e30, 1e45, 1e300, np.nan])
def test_load_accepts_valid_state_with_extreme_values(factor, tmp_path):
    host, monitor = SyntheticHost(HOST_PROFILES[2], 5), Monitor()
    fault = host.inject_offset("m1", 50, 3, 30)
    host.columns["m0"][host.get_mask(60, 40)] *= factor
    host.columns["m2"] *= factor
    for start in range(0, 120, 4):
        monitor.observe(host.to_frame(start, start + 4))
        if start in (52, 64):
            give_verdict(monitor, fault, anomalous=start == 52)
        monitor.save(tmp_path / "state")
        assert len(Monitor.load(tmp_path / "state").incidents()) == len(monitor.incidents())
