import pytest

from tests.network_isolation import require_isolated_ray, run_isolated_tests

INNER_TESTS = """
def test_passing():
    pass

def test_failing():
    print("irrelevant output")
    assert 1 + 1 == 3
"""


def test_run_isolated_tests_reports_each_failure_by_name(tmp_path):
    require_isolated_ray()
    (path := tmp_path / "inner.py").write_text(INNER_TESTS)
    with pytest.raises(pytest.fail.Exception) as failure:
        run_isolated_tests(path)
    message = str(failure.value)
    assert message.startswith("inner.py exited with status 1\nFAILED test_failing\n")
    assert "assert 1 + 1 == 3" in message
    assert "test_passing" not in message
    assert "irrelevant output" not in message
