import pytest

from oddhost.knowledge.table import find_builtin_metadata
from oddhost.sources.prometheus.preset import NODE_EXPORTER_RULES


@pytest.mark.parametrize("rule", NODE_EXPORTER_RULES, ids=lambda rule: rule.name)
def test_rule_matches_builtin_metadata(rule):
    metadata = find_builtin_metadata(rule.name.format("sda"))
    assert metadata.kind == "gauge"
    assert metadata.label.endswith(" on sda") == bool(rule.group_by)
    assert (metadata.unit == "%") == (rule.scale == 100)
    assert (metadata.unit == "KB/s") == (rule.scale == 1 / 1024)
    assert metadata.unit.endswith("/s") == (rule.term.is_rate and rule.scale in (1, 1 / 1024))
