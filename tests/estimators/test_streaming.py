import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import balanced_accuracy_score

from oddhost.estimators import AAD, HAD, BayesianEnsemble
from oddhost.papers.streams import make_crescent_stream

DEFAULT_DETECTORS = [AAD(random_state=0), HAD(), BayesianEnsemble(random_state=0)]
DETECTORS_WITH_BOTH_RULES = [
    clone(detector).set_params(rule=rule) for detector, rule in product(DEFAULT_DETECTORS, ["default", "published"])
]


@pytest.fixture(params=DEFAULT_DETECTORS, ids=repr)
def default_detector(request):
    return clone(request.param)


@pytest.fixture(params=DETECTORS_WITH_BOTH_RULES, ids=repr)
def detector(request):
    return clone(request.param)


def fit_stream(detector, stream):
    for rows, labels in stream:
        detector.partial_fit(rows, labels=labels)
    return detector


def test_first_partial_fit_equals_fit_and_fit_resets(detector):
    stream = make_crescent_stream(3, seed=0)
    rows, labels = stream[1]
    first = clone(detector).partial_fit(rows, labels=labels)
    refitted = fit_stream(detector, stream).fit(rows, labels=labels)
    np.testing.assert_array_equal(first.score_samples(rows), refitted.score_samples(rows))
    assert refitted.n_samples_seen_ == len(rows)


def test_rows_are_predicted_before_learning_and_predict_has_no_side_effects(detector):
    first_batch, *later_batches = make_crescent_stream(4, seed=0)
    detector.fit(first_batch.rows)
    expected = np.zeros((2, 2), int)
    for rows, labels in later_batches:
        labels[::7] = 0
        before = pickle.dumps(detector)
        for label, prediction in zip(labels, detector.predict(rows), strict=True):
            expected[int(label < 0), int(prediction < 0)] += label != 0
        assert pickle.dumps(detector) == before
        detector.partial_fit(rows, labels=labels)
    np.testing.assert_array_equal(detector.confusion_, expected)


def test_pickling_and_batch_size_do_not_change_scores(detector):
    stream = make_crescent_stream(6, seed=1)
    copy = pickle.loads(pickle.dumps(fit_stream(detector.set_params(refit_every=100), stream[:3])))
    rows, labels = map(np.concatenate, zip(*stream[3:], strict=True))
    copy.partial_fit(rows, labels=labels)
    np.testing.assert_array_equal(copy.score_samples(rows), fit_stream(detector, stream[3:]).score_samples(rows))


def test_memory_is_bounded_with_random_labels(detector):
    rng = np.random.default_rng(0)
    detector.set_params(window=60, max_size=30).fit(rng.normal(size=(60, 3)))
    sizes = []
    for _ in range(40):
        detector.partial_fit(rng.normal(size=(100, 3)), labels=rng.choice([-1, 0, 1], 100))
        sizes.append(len(pickle.dumps(detector)))
    assert max(sizes[20:]) < 1.2 * max(sizes[:5])


def test_labels_on_alarms_and_audits_improve_accuracy(default_detector):
    first_batch, *later_batches = make_crescent_stream(30, seed=2)
    rows, labels = map(np.concatenate, zip(*make_crescent_stream(20, seed=3), strict=True))
    before = balanced_accuracy_score(labels, default_detector.fit(first_batch.rows).predict(rows))
    rng = np.random.default_rng(0)
    for batch in later_batches:
        is_labelled = (default_detector.predict(batch.rows) < 0) | (rng.random(100) < 0.2)
        default_detector.partial_fit(batch.rows, labels=batch.labels * is_labelled)
    min_accuracy = (
        0.8 if isinstance(default_detector, HAD) else 0.9
    )  # HAD cannot narrow its kernel to the crescent's concave side
    assert balanced_accuracy_score(labels, default_detector.predict(rows)) > max(before, min_accuracy)


def test_labels_passed_to_fit_take_effect_when_sorted(default_detector):
    rows, labels = map(np.concatenate, zip(*make_crescent_stream(30, seed=0), strict=True))
    order = np.argsort(labels)
    default_detector.fit(rows[order], labels=labels[order])
    assert default_detector.predict([[0, 0.3], [0, 2]]).tolist() == [-1, 1]


@pytest.mark.parametrize("detector_class", [AAD, HAD])
@pytest.mark.parametrize("anomaly_center", [0.0, 1.5, 4.0])
def test_labels_never_make_distant_rows_normal(detector_class, anomaly_center):
    rng = np.random.default_rng(0)
    detector = detector_class().fit(rng.normal(size=(300, 2)))
    for _ in range(8):
        labels = np.where(rng.random(100) < 0.1, -1, 1)
        rows = rng.normal(size=(100, 2))
        rows[labels < 0] = 0.3 * rows[labels < 0] + [anomaly_center, 0]
        detector.partial_fit(rows, labels=labels)
        assert (detector.predict([[-30, 0], [0, 30], [0, -1e6]]) < 0).all()


@pytest.mark.parametrize("seed", range(4))
def test_aad_false_alarm_rate_is_bounded_when_anomalies_look_normal(seed):
    rows = np.random.default_rng(seed).normal(size=(300, 2))
    detector = AAD().fit(rows, labels=[-1] * 20 + [1] * 280)
    assert (detector.predict(rows[20:]) < 0).mean() <= 5 * detector.nu


def test_stream_may_start_with_one_row_at_any_scale(default_detector):
    rows = 1e9 + 1e4 * np.random.default_rng(0).normal(size=(900, 3))
    for chunk in np.split(rows[:600], [1, 2, 5, 50, 300]):
        default_detector.partial_fit(chunk)
    assert (default_detector.predict(rows[600:]) > 0).mean() > 0.8
    assert default_detector.predict([[1.0002e9] * 3]) == -1


def test_constant_stream_is_normal_until_it_changes(default_detector):
    constant_rows = np.full((400, 2), 7.0)
    default_detector.fit(constant_rows).partial_fit(constant_rows, labels=np.ones(400)).partial_fit(constant_rows)
    assert default_detector.predict([[7, 7], [7, 20]]).tolist() == [1, -1]


def test_detector_copies_input_arrays(detector):
    first_batch, (rows, labels) = make_crescent_stream(1, seed=0)
    expected = fit_stream(clone(detector), [first_batch, (rows, labels)]).score_samples(rows)
    fit_stream(detector, [first_batch])
    first_batch.rows.fill(0)
    np.testing.assert_array_equal(detector.partial_fit(rows, labels=labels).score_samples(rows), expected)


@pytest.mark.parametrize("labels", [[1, 1], [1, 2, 1], [1, np.nan, 1], ["a", "b", "c"], [True, False, True]])
def test_partial_fit_rejects_invalid_labels_without_changing_state(default_detector, labels):
    before = pickle.dumps(default_detector.fit(np.eye(3)))
    with pytest.raises(ValueError, match="labels must be"):
        default_detector.partial_fit(np.eye(3), labels=labels)
    assert pickle.dumps(default_detector) == before


def test_first_batch_of_only_anomalies_is_rejected(default_detector):
    with pytest.raises(ValueError, match="not labelled as an anomaly"):
        default_detector.partial_fit(np.eye(3), labels=[-1] * 3)
    with pytest.raises(NotFittedError):
        default_detector.predict(np.eye(3))


def test_fit_error_names_each_invalid_parameter(default_detector):
    for name, value in product(set(default_detector.get_params()) - {"random_state"}, [-1, np.nan, "wrong"]):
        with pytest.raises(ValueError, match=name):
            clone(default_detector).set_params(**{name: value}).fit(np.eye(3))


def test_partial_fit_rejects_reordered_columns(default_detector):
    frame = pd.DataFrame(np.eye(3), columns=["a", "b", "c"])
    with pytest.raises(ValueError, match="feature names"):
        default_detector.partial_fit(frame).partial_fit(frame[["b", "a", "c"]])
