"""The contract of every estimator. Exporting an estimator from the package adds it to these tests."""

import doctest
import inspect
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from oddhost import estimators

PAGES = sorted((Path(__file__).parents[2] / "docs/estimators").glob("*.md"))
# scikit-learn exempts its own SVC and OneClassSVM from these.
EXPECTED_FAILED_CHECKS = {
    f"check_sample_weight_equivalence_on_{form}_data": "as in libsvm" for form in ("dense", "sparse")
}
# For each estimator, a parameter and two values that give different output.
SEARCHED_PARAMETERS = {
    "AAD": ("nu", [0.05, 0.5]),
    "BayesianEnsemble": ("n_bins", [3, 10]),
    "HAD": ("nu", [0.05, 0.5]),
    "HomogeneousClusterLabeling": ("C", [0.01, 10]),
    "KernelICA": ("n_components", [1, 2]),
    "MRMR": ("n_features_to_select", [1, 3]),
    "SVDD": ("nu", [0.05, 0.5]),
    "SVM": ("C", [0.01, 10]),
    "SemiSupervisedSVDD": ("nu", [0.05, 0.5]),
    "SubspaceRegularization": ("kernel", ["linear", "rbf"]),
    "SupportVectorClustering": ("gamma", [0.01, 10]),
    "UFKLDA": ("n_clusters", [2, 3]),
    "UFLDA": ("n_clusters", [2, 3]),
}
for_each_estimator = pytest.mark.parametrize("name", estimators.__all__)


def create_estimator(name, **parameters):
    estimator = getattr(estimators, name)(**parameters)
    return estimator.set_params(random_state=0) if "random_state" in estimator.get_params() else estimator


def compute_output(estimator, rows):
    return estimator.transform(rows) if hasattr(estimator, "transform") else estimator.predict(rows)


def compute_checksum(estimator, rows, _classes=None):
    """Return a score that depends on every value of the most precise output, and on the order of the rows."""
    has_decisions = hasattr(estimator, "decision_function")
    output = (estimator.decision_function(rows) if has_decisions else compute_output(estimator, rows)).ravel()
    return float(np.abs(output) @ np.linspace(1, 2, len(output)))


def list_docstring_entries(documented, section):
    """Return the names in a numpydoc section."""
    body = re.search(rf"^{section}\n-+\n(.*?)(?:\n\n|\Z)", inspect.getdoc(documented), re.MULTILINE | re.DOTALL)[1]
    return re.findall(r"^(\w+) : ", body, re.MULTILINE)


def assert_examples_pass(text, name):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(doctest.DocTestParser().get_doctest(text, {}, name, None, 0))
    assert (failed, attempted > 0) == (0, True)


@pytest.fixture(scope="module")
def training_data():
    classes = np.arange(90) % 2
    rows = np.random.default_rng(0).normal(size=(90, 4)) + 4 * classes[:, None]
    return pd.DataFrame(rows, columns=list("abcd")), classes


@for_each_estimator
@pytest.mark.filterwarnings("ignore")
def test_estimator_passes_scikit_learn_checks(name):
    check_estimator(getattr(estimators, name)(), expected_failed_checks=EXPECTED_FAILED_CHECKS, on_skip=None)


@for_each_estimator
def test_estimator_supports_pickle_clone_and_feature_names(name, training_data):
    frame, classes = training_data
    fitted = create_estimator(name).fit(frame, classes)
    assert list(fitted.feature_names_in_) == list(frame.columns)
    assert np.array_equal(compute_output(pickle.loads(pickle.dumps(fitted)), frame), compute_output(fitted, frame))
    assert np.allclose(compute_output(clone(fitted).fit(frame, classes), frame), compute_output(fitted, frame))
    with pytest.raises(ValueError, match="NaN"):
        compute_output(fitted, frame.assign(a=np.nan))
    with pytest.raises(ValueError, match="feature names"):
        compute_output(fitted, frame[list("dcba")])


@for_each_estimator
def test_estimator_in_pipeline_matches_manual_grid_search(name, training_data):
    """Each grid point's output on each fold equals that of an estimator built and fitted without the search."""
    frame, classes = training_data
    parameter, values = SEARCHED_PARAMETERS[name]
    folds = list(KFold(2).split(frame))
    pipeline = Pipeline([("scaler", StandardScaler()), ("estimator", create_estimator(name))])
    search = GridSearchCV(pipeline, {f"estimator__{parameter}": values}, scoring=compute_checksum, cv=folds)
    search.set_params(error_score="raise").fit(frame, classes)

    expected = np.empty((len(folds), len(values)))
    for fold, (train, test) in enumerate(folds):
        scaler = StandardScaler().fit(frame.iloc[train])
        for index, value in enumerate(values):
            estimator = create_estimator(name, **{parameter: value})
            estimator.fit(scaler.transform(frame.iloc[train]), classes[train])
            expected[fold, index] = compute_checksum(estimator, scaler.transform(frame.iloc[test]))
    assert not np.isclose(*expected.mean(axis=0), rtol=1e-4), f"{parameter} must affect the output"
    np.testing.assert_allclose([search.cv_results_[f"split{fold}_test_score"] for fold in (0, 1)], expected, rtol=1e-6)
    assert search.best_params_ == {f"estimator__{parameter}": values[expected.mean(axis=0).argmax()]}
    assert len(compute_output(search.best_estimator_, frame)) == len(frame)


@for_each_estimator
def test_docstring_lists_every_parameter_and_fitted_attribute(name, training_data):
    estimator = create_estimator(name, **({"kernel": "linear"} if name == "SVM" else {})).fit(*training_data)
    assert list_docstring_entries(type(estimator), "Parameters") == list(inspect.signature(type(estimator)).parameters)
    attributes = {attribute for attribute in dir(estimator) if attribute[0] != "_" and attribute[-1] == "_"}
    assert set(list_docstring_entries(type(estimator), "Attributes")) == attributes
    for method_name, method in inspect.getmembers(estimator, inspect.ismethod):
        if not method_name.startswith("_") and method.__module__.startswith("oddhost"):
            assert list_docstring_entries(method, "Parameters") == list(inspect.signature(method).parameters), method


@for_each_estimator
def test_docstring_example_runs(name):
    assert_examples_pass(inspect.getdoc(getattr(estimators, name)), name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_examples_run(page):
    blocks = re.findall(r"```pycon\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    assert_examples_pass("\n".join(blocks), page.name)


@for_each_estimator
def test_docs_have_example_of_estimator(name):
    assert any(re.search(rf"^(>>>|\.\.\.) .*\b{name}\(", page.read_text(encoding="utf-8"), re.M) for page in PAGES)
