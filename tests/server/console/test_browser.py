"""End-to-end tests of the console in Chromium, whose time zone differs from the server's."""

from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

from tests.engine.synthetic import to_datetime
from tests.server.console.browser import PHONE_OPTIONS, expect, find_button, record_browser_errors
from tests.server.console.fleets import SPECIAL_NAME, backfill_records, create_host, fetch_incident_ids, fetch_verdicts


@pytest.fixture
def console(serve, browser):
    """A server and a function that signs in. The test fails if a page logs a message or requests another origin."""
    server, client = serve(timezone="Asia/Kolkata")
    url, browser_errors = server.config.url, []

    def sign_in(path="/", **options):
        page = browser.new_page(base_url=url, timezone_id="America/Denver", **options)
        page.on(
            "request",
            lambda request: request.url.startswith((f"{url}/", "data:")) or browser_errors.append(request.url),
        )
        record_browser_errors(page, browser_errors)
        page.goto(f"/login?token={server.first_token}")
        assert page.url == f"{url}/"
        page.goto(path)
        return page

    yield SimpleNamespace(server=server, client=client, sign_in=sign_in, browser_errors=browser_errors)
    for context in browser.contexts:
        context.close()
    assert browser_errors == []


def parse_verdict_range(verdict):
    return [datetime.fromisoformat(verdict[key]) for key in ("start", "end")]


def test_login_form_signs_in_after_sign_out(console):
    page = console.sign_in()
    assert page.evaluate("document.cookie") == ""
    find_button(page, "Sign out").click()
    page.wait_for_url("/login")
    page.goto("/learning")
    page.get_by_label("Token").fill(console.server.first_token)
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Learning from verdicts")


def test_incident_page_gives_verdicts_by_key_and_by_click(console):
    backfill_records(console.server, create_host().to_frame())
    incident_ids, page = fetch_incident_ids(console.client), console.sign_in()
    verdict_heading, press = page.locator("#verdict h2"), page.keyboard.press
    press("j")
    press("Enter")
    page.wait_for_url(f"/incidents/{incident_ids[-1]}")
    press("n")
    expect(verdict_heading).to_have_text("Labelled by operator: new normal")
    press("j")
    page.wait_for_url(f"/incidents/{incident_ids[-2]}")
    expect(find_button(page, "New normal")).to_be_disabled()
    press("t")
    page.keyboard.type("runaway fork\n")
    expect(verdict_heading).to_have_text("Labelled by operator: real, runaway fork")
    expect(page.locator("h1")).to_have_text("runaway fork on web")
    expect(page.locator("datalist option")).to_have_attribute("value", "runaway fork")
    press("u")
    expect(verdict_heading).to_have_text("Label this incident")
    find_button(page, "False alarm").click()
    expect(find_button(page, "False alarm")).to_have_attribute("aria-pressed", "true")
    expect(find_button(page, "False alarm")).to_be_focused()
    assert [verdict["anomalous"] for verdict in fetch_verdicts(console.client)] == [False, False]
    find_button(page.locator("#toast"), "Undo").click()
    expect(verdict_heading).to_have_text("Label this incident")
    press("4")
    expect(page.locator(".withdrawn")).to_have_count(2)
    find_button(page, "Withdraw").click()
    expect(page.locator(".withdrawn")).to_have_count(3)
    assert fetch_verdicts(console.client) == []


def test_enter_in_note_field_gives_no_verdict(console):
    backfill_records(console.server, create_host().to_frame())
    page = console.sign_in(f"/incidents/{fetch_incident_ids(console.client)[0]}")
    page.get_by_label("Note").fill("only the backup")
    page.keyboard.press("Enter")
    page.keyboard.press("f")
    expect(page.locator("#verdict h2")).to_have_text("Labelled by operator: false alarm only the backup")


@pytest.mark.parametrize("pointer_type", ["mouse", "touch"])
def test_dragging_over_chart_labels_range(console, pointer_type):
    backfill_records(console.server, create_host().to_frame())
    page = console.sign_in(
        f"/hosts/web?start={to_datetime(36).timestamp():.0f}&end={to_datetime(46).timestamp():.0f}", **PHONE_OPTIONS
    )
    plot = page.locator(".plot").nth(1)
    plot.scroll_into_view_if_needed()
    box = plot.bounding_box()
    points = [{"x": box["x"] + fraction * box["width"], "y": box["y"] + 30} for fraction in (0.8, 0.7, 0.65, 0.6)]
    if pointer_type == "mouse":
        page.mouse.move(**points[0])
        page.mouse.down()
        page.mouse.move(**points[-1], steps=3)
        page.mouse.up()
    else:
        cdp_session = page.context.new_cdp_session(page)
        for event_type, touches in [("Start", points[:1]), *(("Move", [point]) for point in points[1:]), ("End", [])]:
            cdp_session.send("Input.dispatchTouchEvent", {"type": f"touch{event_type}", "touchPoints": touches})
    page.get_by_label("Fault name").fill("slow disk")
    find_button(page, "Submit").click()
    expect(plot.locator(".verdict-range.real")).to_be_visible()
    (verdict,) = fetch_verdicts(console.client)
    assert (verdict["anomalous"], verdict["fault"]) == (True, "slow disk")
    assert parse_verdict_range(verdict) == [
        pytest.approx(to_datetime(hours), abs=timedelta(minutes=4)) for hours in (42, 44)
    ]


def test_range_form_uses_server_timezone_and_shows_errors(console):
    backfill_records(console.server, create_host().to_frame())
    page = console.sign_in("/hosts/web")
    page.keyboard.press("m")
    page.keyboard.press("Escape")
    expect(find_button(page, "Report a missed anomaly")).to_be_focused()
    page.keyboard.press("m")
    page.get_by_label("From").fill("2026-03-04T00:30")
    page.get_by_label("To", exact=True).fill("2026-03-04T00:00")
    page.get_by_label("Note").press("Enter")
    expect(page.get_by_role("status")).to_contain_text("before it starts")
    assert "400" in console.browser_errors.pop()
    page.get_by_label("To", exact=True).fill("2026-03-04T00:45")
    page.get_by_label("Note").press("Enter")
    expect(page.locator("#range-form")).to_be_hidden()
    assert parse_verdict_range(*fetch_verdicts(console.client)) == [to_datetime(43), to_datetime(43.25)]


def test_review_page_gives_replaces_and_withdraws_verdicts(console):
    backfill_records(console.server, create_host().to_frame(), create_host("db", 2).to_frame())
    page = console.sign_in("/review")
    first, second = page.locator(".suggestion").all()[:2]
    page.keyboard.press("f")
    expect(second).to_be_focused()
    page.keyboard.press("r")
    expect(find_button(second, "Real")).to_have_attribute("aria-pressed", "true")
    find_button(first, "Real").click()
    expect(find_button(first, "Real")).to_have_attribute("aria-pressed", "true")
    assert [verdict["anomalous"] for verdict in fetch_verdicts(console.client)] == [True, True]
    find_button(second, "Undo").click()
    expect(find_button(second, "Real")).to_have_attribute("aria-pressed", "false")
    assert len(fetch_verdicts(console.client)) == 1
    page.keyboard.press("k")
    page.keyboard.press("u")
    expect(find_button(first, "Real")).to_have_attribute("aria-pressed", "false")
    assert fetch_verdicts(console.client) == []


def test_shortcuts_are_disabled_while_their_list_is_open(console):
    backfill_records(console.server, create_host().to_frame())
    page = console.sign_in(f"/incidents/{fetch_incident_ids(console.client)[-2]}")
    page.keyboard.press("?")
    expect(page.locator("#shortcuts")).to_be_visible()
    page.keyboard.press("r")
    page.keyboard.press("?")
    expect(page.locator("#shortcuts")).to_be_hidden()
    page.keyboard.press("f")
    expect(find_button(page, "False alarm")).to_have_attribute("aria-pressed", "true")
    with console.server.database.open_connection() as connection:
        assert connection.exec_driver_sql("select anomalous from verdicts").all() == [(False,)]


def test_silences_are_added_and_ended(console):
    backfill_records(console.server, create_host().to_frame())
    page = console.sign_in(f"/incidents/{fetch_incident_ids(console.client)[-1]}")
    page.keyboard.press("s")
    page.get_by_role("link", name="View silences").click()
    page.get_by_label("Hosts").fill("db-*")
    page.get_by_label("From (").fill("2100-01-01T05:30")
    find_button(page, "Silence").click()
    expect(page.locator(".row")).to_contain_text(["active web", "pending db-* maintenance"])
    find_button(page, "End").first.click()
    expect(page.locator(".row")).to_have_count(1)
    (remaining,) = console.client.get("/api/v1/silences").json()["silences"]
    assert (remaining["start"], remaining["end"]) == ("2100-01-01T00:00:00Z", "2100-01-01T02:00:00Z")


def test_live_updates_keep_input_focus_and_scroll_and_report_connection_errors(console):
    page = console.sign_in(viewport={"width": 900, "height": 300})
    backfill_records(console.server, create_host().to_frame(0, 40), create_host("db", 2).to_frame(0, 10))
    expect(page.locator("h1")).to_have_text("No open incidents")
    page.wait_for_load_state()
    page.keyboard.press("/")
    page.keyboard.type("we")
    expect(page.locator(".name")).to_have_text(["web"])
    search = page.get_by_role("searchbox")
    initial_y = search.bounding_box()["y"]
    backfill_records(console.server, create_host().to_frame(40))
    expect(page.locator("h1")).to_have_text("1 open incident")
    expect(search).to_be_focused()
    expect(search).to_have_value("we")
    assert search.bounding_box()["y"] == pytest.approx(initial_y, abs=2)
    assert console.browser_errors == []
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("The server is unavailable")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_be_hidden()
    console.browser_errors.clear()


def test_special_names_are_escaped_and_fit_phone_screen(console):
    name = SPECIAL_NAME + "x" * 80
    backfill_records(console.server, create_host(name).to_frame().rename({"m3": name}))
    page = console.sign_in(**PHONE_OPTIONS)

    def check_page(expected_text=name):
        expect(page.locator("main")).to_contain_text(expected_text)
        expect(page.locator("img, body script")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    check_page()
    page.locator(".row").first.click()
    page.wait_for_url("/incidents/*")
    for field in ("Fault name", "Note"):
        page.get_by_label(field).fill(name)
    find_button(page, "Real").click()
    expect(page.locator("#verdict h2")).to_have_text(f"Labelled by operator: real, {name} {name}")
    find_button(page, "Silence").click()
    expect(page.locator("#silenced")).to_contain_text("Silenced until")
    check_page()
    page.get_by_text("All metrics of this host").click()
    expect(page.locator("h1")).to_have_text(name)
    check_page()
    for path in ("/incidents", "/review", "/learning"):
        page.goto(path)
        check_page()
    page.goto("/silences")
    check_page(name.replace("?", r"\?").replace("*", r"\*"))
