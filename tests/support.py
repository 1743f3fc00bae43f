import os

import pytest


def skip_missing_dependency(reason):
    """Skip a test whose program or library is missing. In CI, which installs everything, fail it instead."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
