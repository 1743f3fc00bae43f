"""The pages of migration plans, in Chromium."""

import json

import pytest

from oddhost.placement.plan import MigrationPlan
from oddhost.server.store import plans
from tests.server.console.browser import PHONE_OPTIONS, expect, find_button, record_browser_errors
from tests.server.console.fleets import SPECIAL_NAME, backfill_records, create_host, fetch_incident_ids
from tests.servers import wait_until


def create_large_inventory():
    names = [SPECIAL_NAME, "web", *(f"kvm-{index:03}" for index in range(360))]
    vms = [
        {"name": f"vm-{host_index}-{index}", "host": name, "cpus": 2, "memory_gb": 8, "pinned": index == 7}
        for host_index, name in enumerate(names)
        for index in range(8)
    ]
    return {"hosts": [{"name": name, "cpus": 32, "memory_gb": 128} for name in names], "vms": vms}


@pytest.fixture
def open_plans_page(serve, browser, tmp_path):
    browser_errors = []

    def open_page(inventory, **options):
        (tmp_path / "cluster.json").write_text(json.dumps(inventory))
        server, client = serve(placement={"inventory": tmp_path / "cluster.json"})
        page = browser.new_page(base_url=server.config.url, **options)
        record_browser_errors(page, browser_errors)
        page.goto(f"/login?token={server.first_token}")
        page.get_by_role("link", name="Plans").click()
        return server, client, page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert browser_errors == []


def test_plans_page_handles_large_cluster_on_phone(open_plans_page, tmp_path):
    *_, page = open_plans_page(create_large_inventory(), **PHONE_OPTIONS)
    expect(page.locator(".cluster-host")).to_have_count(50)
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#cluster-hosts .pager")).to_contain_text("51 to 100 of 362 hosts")
    page.get_by_role("searchbox").fill("vm-0-3")
    expect(page.locator(".cluster-host b")).to_have_text([SPECIAL_NAME])
    find_button(page, "Plan evacuation").click()
    expect(page.locator(".plan h3 a")).to_have_text(f"Evacuate {SPECIAL_NAME}")
    expect(page.locator(".moves li")).to_have_count(7)
    expect(page.locator(".unplaced li")).to_have_text("vm-0-7it is pinned")
    expect(find_button(page, "Approve")).to_be_disabled()
    expect(page.locator(".plan .actions")).to_contain_text("has no libvirt URI")
    page.goto("/plans")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_OPTIONS["viewport"]["width"]
    find_button(page, "Dismiss").click()
    expect(page.locator("#other-plans .status")).to_have_text("dismissed")
    (tmp_path / "cluster.json").write_text("{")
    expect(page.locator("#cluster-errors")).to_contain_text("cluster.json")


def test_approve_migrates_guest_after_confirmation_and_stop_cancels_migration(open_plans_page, two_daemons, daemons):
    _, client, page = open_plans_page(json.loads(two_daemons.read_text()))
    (source, destination), confirmations = daemons, []

    def click_approve(dialog_action):
        page.once("dialog", lambda dialog: (confirmations.append(dialog.message), getattr(dialog, dialog_action)()))
        find_button(page, "Approve").click()

    source.query_guest(lambda domain: domain.migrateSetMaxSpeed(1))
    client.post("/api/v1/plans", json={"host": "a"})
    click_approve("dismiss")
    page.goto("/plans/1")
    assert confirmations == ["Evacuate a: migrate 1 running VM now?"]
    expect(page.locator(".status")).to_have_text("advice")
    click_approve("accept")
    expect(page.locator(".log")).to_contain_text("operator: Moving guest from a to b")
    find_button(page, "Stop").click()
    wait_until(lambda: "Could not move guest" in client.get("/api/v1/plans/1").text)
    assert (source.is_running_guest(), destination.is_running_guest()) == (True, False)
    source.query_guest(lambda domain: domain.migrateSetMaxSpeed(1000))
    page.goto("/plans")
    find_button(page, "Plan evacuation").click()
    click_approve("accept")
    expect(page.locator(".status")).to_have_text("done")
    assert (source.is_running_guest(), destination.is_running_guest()) == (False, True)


def test_incident_and_plan_link_to_each_other(open_plans_page):
    server, client, page = open_plans_page({"hosts": [{"name": "web", "cpus": 8, "memory_gb": 32}]})
    backfill_records(server, create_host().to_frame())
    incident = fetch_incident_ids(client)[-1]
    page.goto(f"/incidents/{incident}")
    plan = MigrationPlan(
        "web",
        "evacuate",
        "no VM accounts for it",
        (),
        {},
        server.placement_controller.load_cluster()[0].compute_fingerprint(),
    )
    with server.database.begin_transaction() as connection:
        plans.insert_plan(connection, plan, incident, server.service.clock())
    page.get_by_role("link", name="Plan: Evacuate web").click()
    expect(page.locator(".plan .actions")).to_contain_text("it moves nothing")
    page.get_by_role("link", name="View incident").click()
    page.wait_for_url(f"/incidents/{incident}")
