"""Run the README's command and its Python example, and update their outputs and the report's screenshot.

Needs the development tools and Chromium: python scripts/refresh_readme.py
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parents[1]
README, SCREENSHOT = ROOT / "README.md", ROOT / "docs/images/report.png"
MAX_SCREENSHOT_BYTES = 150_000

COMMAND_BLOCK = re.compile(r"(?P<head>```console\n\$ (?P<code>[^\n]*)\n).*?(?=```)", re.DOTALL)
EXAMPLE_BLOCK = re.compile(r"(?P<head>```python\n(?P<code>[^`]*)```\n\n```text\n).*?(?=```)", re.DOTALL)


def refresh_outputs(readme: str, directory: Path) -> str:
    """Return `readme` with the current outputs of its command and its example, which are run in `directory`."""

    def run_python(*arguments: str) -> str:
        environment = os.environ | {"COLUMNS": "80", "TTY_COMPATIBLE": "0", "FORCE_COLOR": ""}
        return subprocess.check_output([sys.executable, *arguments], cwd=directory, env=environment, text=True)

    readme, command_count = COMMAND_BLOCK.subn(
        lambda block: block["head"] + run_python("-m", *shlex.split(block["code"])), readme
    )
    readme, example_count = EXAMPLE_BLOCK.subn(lambda block: block["head"] + run_python("-c", block["code"]), readme)
    if not (command_count and example_count):
        raise ValueError("the README needs a console block, and a python block with a text block after it")
    return readme


def take_screenshot(report: Path) -> None:
    """Capture the report down to the end of its first incident."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 1200}, color_scheme="light", offline=True)
        page.goto(report.as_uri())
        bottom = page.locator("article").first.evaluate("card => card.getBoundingClientRect().bottom")
        page.screenshot(path=SCREENSHOT, clip={"x": 0, "y": 0, "width": 1200, "height": bottom + 10})


def main() -> None:
    with TemporaryDirectory() as directory:
        README.write_text(refresh_outputs(README.read_text(encoding="utf-8"), Path(directory)), encoding="utf-8")
        take_screenshot(Path(directory, "oddhost-demo.html"))
    if SCREENSHOT.stat().st_size > MAX_SCREENSHOT_BYTES:
        sys.exit(f"{SCREENSHOT} is larger than {MAX_SCREENSHOT_BYTES:,} bytes")


if __name__ == "__main__":
    main()
