from datetime import timedelta

import pytest

import oddhost
from oddhost.demo import FAULTS, RECORDING
from oddhost.evaluate.evaluation import evaluate_sources


def test_evaluate_sources_runs_both_passes_and_writes_report(tmp_path):
    stages = []
    evaluation = evaluate_sources(
        oddhost.Monitor, [RECORDING], FAULTS, with_operator=True, progress=lambda stage, *_: stages.append(stage)
    )
    value = evaluation.to_json()
    assert [value[name]["overall"]["caught"] for name in ("no_verdicts", "operator")] == [1, 1]
    assert value["operator"]["visit_seconds"] < 3600
    assert list(dict.fromkeys(stages)) == ["Reading", "Replaying", "Replaying with verdicts"]
    assert evaluation.format_warnings() == []
    evaluation.write_report(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text().count("<polyline") == 12


@pytest.mark.parametrize(("options", "cause"), [({"wrong": 2}, "got 2"), ({"visit": timedelta(0)}, "got 0 s")])
def test_evaluate_sources_checks_operator_before_reading(tmp_path, options, cause):
    with pytest.raises(oddhost.OddhostError, match=cause):
        evaluate_sources(oddhost.Monitor, [tmp_path / "missing"], tmp_path / "missing", with_operator=True, **options)
