"""The rules that every engine component follows, and the extension points."""

import ast
import inspect
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from numba import njit

import oddhost
from oddhost.core.jit import compute_cache_key
from oddhost.engine import parameters
from oddhost.engine.components import HOST_LAYOUT, METRIC_LAYOUT, HostState, MetricState, score_with_components
from oddhost.engine.features.baseline import compute_deviations
from oddhost.engine.features.extraction import MetricFeatures, RecordSummary
from oddhost.engine.scoring.component import RecordContext
from oddhost.engine.scoring.evidence import compute_alert_ratios, compute_evidence
from oddhost.engine.scoring.recurrence import compute_novelty
from oddhost.engine.scoring.svdd import SvddModel, compute_svdd_distance
from oddhost.engine.serialization import load_host
from tests.engine.synthetic import HOST_PROFILES, SyntheticHost, give_verdict

PACKAGE = Path(oddhost.__file__).parent
ENGINE_FILES = sorted((PACKAGE / "engine").rglob("*.py"))
STATE_TYPES = [*HOST_LAYOUT.state_types, *METRIC_LAYOUT.state_types]


@pytest.mark.parametrize("state_type", STATE_TYPES, ids=lambda state_type: state_type.__name__)
def test_state_documents_every_field(state_type):
    assert state_type.__doc__
    assert all(field.description for field in state_type.fields.values())


@pytest.mark.parametrize("owner", [HostState, MetricState])
def test_component_attribute_has_name_of_its_state(owner):
    assert list(owner.fields) == [field.convert.component_name for field in owner.fields.values()]


def find_written_attributes(source):
    """Return the names of attributes that are assigned, directly, by index or through `get_column`."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            while isinstance(node, ast.Subscript):
                node = node.value
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "get_column":
                node = node.func.value
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "batch"):
                names.add(node.attr)
    return names


def test_find_written_attributes_sees_each_form():
    source = "m.scale.floor = 0; s.peaks[0] += 1; State.origin.get_column(m)[:] = x.ceiling"
    assert find_written_attributes(source) == {"floor", "peaks", "origin"}


def test_only_owning_module_writes_a_field():
    owners = defaultdict(set)
    for state_type in STATE_TYPES:
        for name in state_type.fields:
            owners[name].add(Path(inspect.getfile(state_type)))
    foreign_writes = [
        (path.name, name)
        for path in ENGINE_FILES
        for name in find_written_attributes(path.read_text())
        if name in owners and path not in owners[name]
    ]
    assert foreign_writes == []


@njit
def score_record(host_array, metrics, features, svdd_model, rules):
    host = host_array[0]
    deviations = compute_deviations(metrics[1], 50.0, 0.0, 0.0)
    summary = RecordSummary(1.0, 0.5, 2.0, 1.0, False)
    distance = compute_svdd_distance(svdd_model, features.residuals, np.empty(200, np.float32))
    context = RecordContext(host, metrics, features, summary, svdd_model, distance)
    ratios = compute_alert_ratios(host, compute_evidence(host, features, summary, distance, 0.0), features, rules)
    compute_novelty(host, metrics, features.deviations, 1e10, 600.0, np.empty(200, np.float32))
    return deviations, ratios, score_with_components(context)


def test_scoring_changes_no_state():
    host = SyntheticHost(HOST_PROFILES[2], 3)
    false_positive = host.inject_offset("m1", 50, 1, 30)
    give_verdict(monitor := host.scan(), false_positive, anomalous=False)
    detector = load_host(monitor.engine.export_host("web"), "the host")
    svdd, deviations = detector.svdd, np.array([[0, 0], [20, 20], [0, 0], [0, 0]], np.float32)
    features = MetricFeatures(deviations[:, 0].copy(), deviations, np.zeros(8, np.int64), np.zeros(4, np.int64))
    arrays = (detector.host_array, detector.registry.states, svdd.new_samples, detector.suppression_rules, *features)
    before = [array.tobytes() for array in arrays]
    model = SvddModel(svdd.support_vectors, svdd.weights, svdd.gamma, svdd.new_samples)
    measured, ratios, contribution = score_record(*arrays[:2], features, model, detector.suppression_rules)
    assert [array.tobytes() for array in arrays] == before
    assert (measured.residual, ratios.matched_rule) == (50, 0)
    assert contribution.log_score > 0


def run_python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_cache_key_changes_with_any_source_file_or_option(tmp_path):
    (tmp_path / "package").mkdir()
    (path := tmp_path / "package" / "module.py").write_text("LIMIT = 1")
    key = compute_cache_key([tmp_path])
    assert compute_cache_key([tmp_path]) == key != compute_cache_key([tmp_path], "an override")
    path.write_text("LIMIT = 2")
    assert compute_cache_key([tmp_path]) != key


def test_parameter_table_describes_each_constant():
    for name, parameter in parameters.TABLE.items():
        assert getattr(parameters, name) == parameter.default
        assert all((parameter.unit, parameter.meaning, parameter.origin))


def test_parameter_table_has_no_unused_row():
    others = "".join(path.read_text() for path in PACKAGE.rglob("*.py") if path.name != "parameters.py")
    assert [name for name in parameters.TABLE if name not in others] == []


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ('{"FAST_ALPHA": 1}', "1.0"),
        ('{"FAST_ALFA": 1}', "unknown parameter 'FAST_ALFA'"),
        ('{"WARM_UP_RECORDS": 1.5}', "WARM_UP_RECORDS must be of type int, got 1.5"),
        ("[1]", "must be a JSON object"),
    ],
)
def test_parameter_overrides_are_validated_and_applied(overrides, expected):
    script = "from oddhost.engine import parameters; print(parameters.FAST_ALPHA)"
    result = run_python(script, ODDHOST_ENGINE_PARAMETERS=overrides)
    assert expected in (result.stdout + result.stderr).splitlines()[-1]
