import os
import shutil

import pytest
from hypothesis import settings

from tests.support import skip_missing_dependency

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "slow: takes over 20 s, so it runs first and no worker ends long after the others"
    )


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use one worker more than there are CPUs, because many tests wait for a server or a timer."""
    return (os.cpu_count() or 1) + 1


@pytest.fixture(scope="session")
def program():
    """Find a system program by name."""
    return lambda name: shutil.which(name) or skip_missing_dependency(f"{name} is not installed")


@pytest.fixture(scope="module")
def browser(program):
    from playwright.sync_api import sync_playwright

    chromium = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


pytest_plugins = ["tests.servers", "tests.placement.daemons"]
