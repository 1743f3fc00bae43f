"""Helpers for the tests that drive Chromium. The module imports without Playwright, so that they can be skipped."""

import re

PHONE_OPTIONS = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}


def expect(locator):
    """Return Playwright's assertions for `locator`, with a timeout that tolerates a loaded machine."""
    from playwright import sync_api

    sync_api.expect.set_options(timeout=30_000)
    return sync_api.expect(locator)


def find_button(container, name_prefix):
    return container.get_by_role("button", name=re.compile(f"^{name_prefix}"))


def record_browser_errors(page, errors):
    """Append the page's console messages and uncaught exceptions to `errors`."""
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(str(error)))
