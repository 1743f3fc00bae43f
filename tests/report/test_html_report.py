"""The HTML report in Chromium."""

import pytest

from oddhost.core.incident import MetricAttribution
from tests.report import examples
from tests.report.examples import make_host, make_incident

MARKUP_NAME = "\"'></title></style><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}"


@pytest.fixture
def expect(browser):
    """Playwright's assertions, imported late so that collection works without Playwright."""
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def open_report(browser, tmp_path):
    """Open a report from a file, and check that it makes no other request and logs nothing."""
    file, unexpected_events = tmp_path / "report.html", []

    def open_page(incidents, hosts, **options):
        file.write_text(examples.render_page(incidents, hosts), encoding="utf-8")
        page = browser.new_page(offline=True, **options)
        page.on("request", lambda request: request.url == file.as_uri() or unexpected_events.append(request.url))
        page.on("console", lambda message: unexpected_events.append(message.text))
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert unexpected_events == []


def test_incident_card_has_summary_and_chart_for_each_metric(open_report, expect):
    page = open_report([make_incident()], [make_host()])
    expect(page.locator("h1")).to_have_text("1 incident on web-1")
    expect(page.locator(".sentence")).to_contain_text("rose to 97 where 20 was expected")
    expect(page.locator("figure")).to_have_count(2)
    chart = page.locator("figure").first
    frame, span, band, line = (chart.locator(part).bounding_box() for part in ("svg", ".span", ".band", ".actual"))
    assert (span["x"] - frame["x"]) / frame["width"] == pytest.approx(0.5, abs=0.01)
    assert line["y"] < band["y"] - frame["height"] / 2


def test_timeline_marker_links_to_incident_in_large_fleet(open_report, expect):
    hosts = [make_host(f"web-{index:03}") for index in range(200)]
    page = open_report([make_incident(id=f"id{index}", host=status.host) for index, status in enumerate(hosts)], hosts)
    page.get_by_text("180 more hosts, 180 with incidents").click()
    page.locator(".host", has_text="web-150").get_by_role("link").click()
    expect(page.get_by_role("heading", name="CPU anomaly on web-150")).to_be_in_viewport()


def test_markup_in_names_is_escaped(open_report, expect):
    page = open_report(
        [make_incident(host=MARKUP_NAME, fault=MARKUP_NAME, metrics=(MetricAttribution(MARKUP_NAME, 9.0, 1.0),))],
        [make_host(MARKUP_NAME)],
    )
    expect(page.locator("img, script")).to_have_count(0)
    assert MARKUP_NAME in page.title()
    for part in (".name", ".mark", "h3", ".sentence", ".metric"):
        expect(page.locator(part)).to_contain_text(MARKUP_NAME)


def test_long_names_fit_narrow_viewport(open_report):
    name = "x" * 120
    metrics = tuple(MetricAttribution(f"{name}{index}", 9e12, 1.0) for index in range(5))
    page = open_report(
        [make_incident(host=name, metrics=metrics)], [make_host(name)], viewport={"width": 340, "height": 700}
    )
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.locator("article").scroll_into_view_if_needed()
    for box in (part.bounding_box() for part in page.locator("figure, .rule span, .others li").all()):
        assert 0 <= box["x"] < box["x"] + box["width"] <= 340


@pytest.mark.parametrize(("scheme", "dark"), [("light", False), ("dark", True)])
def test_colour_scheme_follows_system(open_report, expect, scheme, dark):
    page = open_report([], [make_host()], color_scheme=scheme)
    red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/[0-9]+/)[0]")
    assert (int(red) < 128) == dark
    expect(page.locator("h1")).to_have_text("No incidents")
