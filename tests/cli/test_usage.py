import sys

import pytest


@pytest.mark.parametrize(
    ("arguments", "module", "extra"),
    [
        ("reproduce results", "matplotlib", "papers"),
        ("demo --serve", "prometheus_client", "server"),
        ("token list --data data", "platformdirs", "server"),
    ],
)
def test_missing_extra_is_named_with_status_1(oddhost, monkeypatch, arguments, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    result = oddhost(*arguments.split())
    assert result.error == f"error: this command needs the `{extra}` extra: pip install 'oddhost[{extra}]'"
    assert result.status == 1


@pytest.mark.parametrize(
    ("arguments", "prefix"),
    [
        ("agent", "specify --record"),
        ("inject", "specify one of"),
        ("plan --inventory cluster.json", "specify one of"),
        ("token add", "specify one of"),
        ("scan any.csv --workers 2", "--workers requires --ray"),
        ("scan any.csv --ray local --detector aad", "--detector aad cannot be used with --ray"),
        ("demo --port 8460", "--port requires --serve"),
    ],
)
def test_invalid_option_combination_exits_with_status_2(oddhost, arguments, prefix):
    result = oddhost(*arguments.split())
    assert result.error.startswith(f"error: {prefix}")
    assert result.status == 2
