"""Which fault name an incident gets from earlier verdicts, and when it gets none."""

import math

import numpy as np
import pytest

from oddhost.engine.features.quantization import STEPS_PER_DOUBLING, SUSTAINED
from oddhost.engine.feedback.naming import classify_fault, compute_similarity
from oddhost.engine.feedback.store import FeedbackRecord
from oddhost.engine.incidents.history import RecordWindow
from oddhost.engine.incidents.sample import DeviationSample
from oddhost.engine.parameters import MAX_VERDICTS
from tests.engine.synthetic import HostProfile, SyntheticHost, get_incidents_between, to_datetime


def make_sample(**deviations):
    """Return a sample of one record, with the given z-score for each metric."""
    sizes = np.array(list(deviations.values()), float)
    codes = np.zeros((1, len(sizes), 2), np.int8)
    codes[0, :, SUSTAINED] = np.round(STEPS_PER_DOUBLING * np.sign(sizes) * np.log2(1 + np.abs(sizes)))
    rows = RecordWindow(np.zeros(1, np.int64), np.ones(1, np.float32), np.ones(1, np.float32), codes)
    return DeviationSample(tuple(deviations), rows, np.concatenate([codes, codes]), np.ones((len(sizes), 2)))


def make_feedback(fault, **deviations):
    return FeedbackRecord(fault, "web", 0, 0, True, fault, None, 0, make_sample(**deviations), True, None)


@pytest.mark.parametrize("seed", range(3))
def test_strong_examples_classify_weak_faults_on_wide_host(seed):
    faults = {
        "hog": {"m0": 90, "m1": -90, "m2": 60},
        "storm": {"m0": 90, "m1": -90, "m3": 200, "m4": 60},
        "leak": {"m5": 300, "m6": -80},
    }
    host = SyntheticHost(HostProfile(seed, 300, 100, 1), 9)
    injected = [(pattern, size) for size in (1, 0.1) for pattern in faults.values()] + [
        ({"m7": 90, "m8": 90, "m2": 60}, 1)
    ]
    for index, (pattern, size) in enumerate(injected):
        for name, sigmas in pattern.items():
            host.inject_offset(name, 100 + 11 * index, 1, size * sigmas)
    monitor = host.scan(130)
    for index, name in enumerate(faults):
        monitor.verdict("web", to_datetime(100 + 11 * index), to_datetime(100.9 + 11 * index), fault=name)
    monitor.observe(host.to_frame(130))
    assert [incident.fault for incident in get_incidents_between(monitor, 130)] == [*faults, None]


def test_noise_in_idle_metrics_neither_masks_nor_matches_fault():
    rng = np.random.default_rng(0)
    noise = [{f"m{index}": rng.normal(0, 0.5) for index in range(100)} for _ in range(3)]
    feedback = [make_feedback("hog", **noise[0], user=100, idle=-100)]
    assert classify_fault(make_sample(**noise[1], user=4, idle=-4), feedback) == "hog"
    assert classify_fault(make_sample(**noise[2], user=0, idle=0), feedback) is None


def test_one_large_shared_deviation_does_not_dominate():
    feedback = [
        make_feedback("backup", load=3000, reads=30, sent=30),
        make_feedback("restore", load=30, writes=30, received=30),
    ]
    assert classify_fault(make_sample(load=3000, writes=30, received=30), feedback) == "restore"


def test_metrics_match_by_name_and_missing_ones_lower_score():
    assert (
        classify_fault(make_sample(b=-9, c=0, a=9), [make_feedback("up", a=9, b=-9), make_feedback("down", a=-9, b=9)])
        == "up"
    )
    assert classify_fault(make_sample(a=9), [make_feedback("wide", a=9, b=9, c=9)]) is None
    assert classify_fault(make_sample(a=0), [make_feedback("still", a=0)]) is None


def test_only_latest_examples_count_and_latest_wins_ties():
    first, later = make_feedback("leak", a=9), [make_feedback("leak", b=9)] * MAX_VERDICTS
    assert classify_fault(make_sample(a=9), [first, *later[1:]]) == "leak"
    assert classify_fault(make_sample(a=9), [first, *later]) is None
    assert classify_fault(make_sample(a=9), [first, make_feedback("cache", a=9)]) == "cache"


def test_similarity_is_cosine_of_squared_logarithms():
    first_sample, second_sample = make_sample(a=3, b=-1, c=1), make_sample(d=7, b=1, a=3)
    assert compute_similarity(first_sample, second_sample) == pytest.approx(
        (16 - 1) / math.sqrt((16 + 1 + 1) * (81 + 1 + 16))
    )
    assert compute_similarity(first_sample, first_sample) == pytest.approx(1)


def test_strong_incident_needs_closer_match_than_weak_one():
    feedback = [make_feedback("hog", a=100, b=100)]
    assert classify_fault(make_sample(a=3, b=3, c=3, d=3), feedback) == "hog"
    assert classify_fault(make_sample(a=100, b=100, c=100, d=100), feedback) is None


def test_incident_with_negligible_deviations_is_not_classified():
    assert classify_fault(make_sample(a=0.5, b=0.5, c=0.3), [make_feedback("hog", a=100, b=100)]) is None
