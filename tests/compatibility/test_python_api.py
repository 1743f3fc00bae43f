"""Every import path, parameter and attribute that the released docs show still exists."""

import ast
import inspect
import pkgutil
import tomllib

import numpy as np
import pytest

import oddhost
from oddhost import estimators
from oddhost.demo import FAULTS, RECORDING
from oddhost.estimators.criteria import separation
from oddhost.evaluate import backtest, read_labels
from oddhost.knowledge import Knowledge
from oddhost.pipelines.monitor import PaperMonitor
from oddhost.sources import stream
from oddhost.svm import Kernel, WarmSVDD, WarmSVM, fit_one_against_one, fit_svdd
from tests.compatibility.snapshot import SNAPSHOT_DIRECTORY

RELEASED_API = tomllib.loads((SNAPSHOT_DIRECTORY / "python_api.toml").read_text(encoding="utf-8"))
EMPTY = inspect.Parameter.empty


def parse_parameters(source):
    """Return the name, the position (None if keyword-only) and the default of each parameter in `source`."""
    arguments = ast.parse(f"def function({source}): ...").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    positions = [*range(len(arguments.args)), *[None] * len(arguments.kwonlyargs)]
    return [
        (argument.arg, position, EMPTY if default is None else ast.literal_eval(default))
        for argument, position, default in zip(arguments.args + arguments.kwonlyargs, positions, defaults, strict=True)
    ]


def find_signature_changes(function, released_source):
    """Return a message for each way in which a call that fits `released_source` could break with `function`."""
    parameters = {name: value for name, value in inspect.signature(function).parameters.items() if name != "self"}
    positional = [name for name, value in parameters.items() if value.kind <= value.POSITIONAL_OR_KEYWORD]
    messages = []
    for name, position, default in parse_parameters(released_source):
        name_at_position = positional[position] if position is not None and position < len(positional) else None
        parameter = parameters.pop(name_at_position if name.startswith("_") else name, None)
        if parameter is None:
            messages.append(f"{name} is missing")
        elif position is not None and parameter.name != name_at_position:
            messages.append(f"{name} is not at position {position}")
        elif parameter.kind == parameter.POSITIONAL_ONLY and not name.startswith("_"):
            messages.append(f"{name} is positional-only")
        elif default is not EMPTY and (parameter.default is EMPTY or default not in (..., parameter.default)):
            messages.append(f"{name} does not default to {default!r}")
    for name, parameter in parameters.items():
        if parameter.default is EMPTY and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            messages.append(f"{name} is new and required")
    return messages


@pytest.fixture(scope="module")
def training_data():
    classes = np.arange(60) % 2
    return np.random.default_rng(0).normal(size=(60, 3)) + 4 * classes[:, None], classes


@pytest.fixture(scope="module")
def instances(training_data):
    """An instance of each type that the docs describe, obtained as they show."""
    rows, classes = training_data
    monitor, records = oddhost.Monitor(), oddhost.read(RECORDING)
    monitor.observe(records)
    incident = monitor.incidents()[0]
    result = backtest(oddhost.Monitor, records, read_labels(FAULTS))
    machine = fit_svdd(rows, Kernel("rbf"), nu=0.05)
    with stream([RECORDING]) as recording:
        yield {
            "monitor": monitor,
            "paper_monitor": PaperMonitor("had"),
            "incident": incident,
            "incident_metric": incident.metrics[0],
            "metric_metadata": Knowledge().about("cpu.%user"),
            "recording": recording,
            "backtest": result,
            "figures": result.figures(),
            "machine": machine,
            "machine_space": machine.space,
            "one_against_one": fit_one_against_one(rows, classes, Kernel("rbf"), 1.0),
            "warm_svdd": WarmSVDD(rows, Kernel("rbf"), nu=0.05),
            "warm_svm": WarmSVM(rows, 2 * classes - 1, Kernel("rbf"), 1.0),
            "separation": separation(rows, classes),
        }


@pytest.mark.parametrize("path", RELEASED_API["imports"])
def test_released_import_path_resolves(path):
    assert pkgutil.resolve_name(path) is not None


@pytest.mark.parametrize("path", RELEASED_API["signatures"])
def test_callable_keeps_released_parameters(path):
    assert find_signature_changes(pkgutil.resolve_name(path), RELEASED_API["signatures"][path]) == []


@pytest.mark.parametrize("name", RELEASED_API["attributes"])
def test_instance_keeps_released_attributes(name, instances):
    missing = [attribute for attribute in RELEASED_API["attributes"][name] if not hasattr(instances[name], attribute)]
    assert missing == []


@pytest.mark.parametrize("name", RELEASED_API["fitted_attributes"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_estimator_keeps_released_fitted_attributes(name, training_data):
    parameters = {"SVM": {"kernel": "linear"}, "UFLDA": {"n_clusters": 2}, "UFKLDA": {"n_clusters": 2}}.get(name, {})
    estimator = getattr(estimators, name)(**parameters)
    if "random_state" in estimator.get_params():
        estimator.set_params(random_state=0)
    estimator.fit(*training_data)
    assert [
        attribute for attribute in RELEASED_API["fitted_attributes"][name] if not hasattr(estimator, attribute)
    ] == []


def test_read_accepts_released_prometheus_keywords(tmp_path):
    """`read` takes these through `**`, so its signature does not show them."""
    path = tmp_path / "metrics.csv"
    path.write_text("time,cpu\n2026-03-02T14:00:00Z,1\n")
    unset = "since until selector username password password_file bearer_token bearer_token_file ca_file"
    keywords = dict.fromkeys(unset.split()) | {"step": "60s", "host_label": "instance", "queries": {}, "headers": {}}
    assert oddhost.read(path, **keywords).columns == ["time", "host", "cpu"]
    with pytest.raises(TypeError):
        oddhost.read(path, unknown_keyword=1)


def test_monitor_settings_are_assignable():
    monitor = oddhost.Monitor()
    monitor.sensitivity, monitor.mute = 5, ["cpu.*"]
    assert (monitor.sensitivity, tuple(monitor.mute)) == (5, ("cpu.*",))


def test_exceptions_keep_released_base_classes():
    assert issubclass(oddhost.InputError, oddhost.OddhostError)
    assert issubclass(oddhost.OddhostError, ValueError)
    assert issubclass(oddhost.InputWarning, Warning)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda renamed, nu=0.05, extra=1, *, tol=2, more=3: None, []),
        (lambda rows, nu=0.05: None, ["tol is missing"]),
        (lambda rows, extra=1, nu=0.05, *, tol=1: None, ["nu is not at position 1"]),
        (lambda rows, nu=0.5, *, tol: None, ["nu does not default to 0.05", "tol does not default to Ellipsis"]),
        (lambda rows, nu=0.05, *, tol=1, seed: None, ["seed is new and required"]),
    ],
)
def test_find_signature_changes_reports_only_breaking_changes(function, expected):
    assert find_signature_changes(function, "_rows, nu=0.05, *, tol=...") == expected
