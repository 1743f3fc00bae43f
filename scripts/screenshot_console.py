"""Write docs/images/console.png: the page of the demo's first incident, with a fault name typed into its form.

Requires the development dependencies and Chromium: python scripts/screenshot_console.py
"""

import shutil
import subprocess
import sys

from playwright.sync_api import sync_playwright
from refresh_readme import MAX_SCREENSHOT_BYTES, ROOT

IMAGE_PATH = ROOT / "docs/images/console.png"
VIEWPORT_WIDTH = 1200


def capture_screenshot(login_link: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 1000}, color_scheme="light")
        page.goto(login_link)
        page.get_by_role("link", name="CPU anomaly on").click()
        page.get_by_label("Fault name").fill("runaway job")
        form_bottom = page.locator(".inline-form").evaluate("form => form.getBoundingClientRect().bottom")
        page.screenshot(path=IMAGE_PATH, clip={"x": 0, "y": 0, "width": VIEWPORT_WIDTH, "height": form_bottom + 14})


def main() -> None:
    with subprocess.Popen([sys.executable, "-m", "oddhost", "demo", "--serve"], stdout=subprocess.PIPE) as demo:
        try:
            capture_screenshot(demo.stdout.readline().split()[-1].decode())
        finally:
            demo.terminate()
    if (size_bytes := IMAGE_PATH.stat().st_size) > MAX_SCREENSHOT_BYTES:
        sys.exit(f"{IMAGE_PATH} has {size_bytes:,} bytes; the limit is {MAX_SCREENSHOT_BYTES:,}")


if __name__ == "__main__":
    main()
