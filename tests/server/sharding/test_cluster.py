from pathlib import Path

import pytest

from tests.network_isolation import run_isolated_tests


@pytest.mark.slow
def test_cluster_matches_single_process_despite_failures():
    run_isolated_tests(Path(__file__).with_name("isolated_cluster.py"))
