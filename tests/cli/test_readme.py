from scripts.refresh_readme import MAX_SCREENSHOT_BYTES, README, SCREENSHOT, refresh_outputs


def test_readme_shows_current_outputs(tmp_path):
    readme = README.read_text(encoding="utf-8")
    assert refresh_outputs(readme, tmp_path) == readme, "run python scripts/refresh_readme.py"


def test_readme_screenshot_is_linked_and_small():
    assert f"({SCREENSHOT.relative_to(README.parent)})" in README.read_text(encoding="utf-8")
    assert SCREENSHOT.stat().st_size <= MAX_SCREENSHOT_BYTES
