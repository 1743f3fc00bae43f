import pytest

from tests.compatibility.snapshot import find_incompatibilities

RELEASED = {"port": {"default": 8460}, "flags": ["--json", "--state"]}


def test_find_incompatibilities_allows_additions_and_reordering():
    actual = {"port": {"default": 8460, "maximum": 65_535}, "flags": ["--state", "--new", "--json"], "new": 1}
    assert find_incompatibilities(RELEASED, actual) == []


@pytest.mark.parametrize(
    ("actual", "message"),
    [
        ({"flags": ["--json", "--state"]}, "/port: missing"),
        (RELEASED | {"port": {"default": 80}}, "/port/default: expected 8460, got 80"),
        (RELEASED | {"flags": ["--json"]}, "/flags: no item matches '--state'"),
        (RELEASED | {"port": None}, "/port: expected {'default': 8460}, got None"),
    ],
)
def test_find_incompatibilities_reports_removals_and_changes(actual, message):
    assert find_incompatibilities(RELEASED, actual) == [message]
