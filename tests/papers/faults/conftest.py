import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def disk_directory():
    """Yield a directory on a real disk. `tmp_path` may be on tmpfs."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        yield Path(name)
