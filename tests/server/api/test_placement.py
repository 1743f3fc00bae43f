"""Placements, the cluster and plans through a real server, on a JSON inventory and libvirt's test driver."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import select

from oddhost.server.store import schema
from tests.server.credentials import issue_token

DRIVER_URI = "test:///default"
INVENTORY = {
    "hosts": [{"name": name, "cpus": 8, "memory_gb": 32} for name in "abc"],
    "vms": [
        {"name": "db-1", "host": "a", "cpus": 2, "memory_gb": 8, "group": "db"},
        {"name": "db-2", "host": "b", "cpus": 4, "memory_gb": 8, "group": "db"},
        {"name": "licence", "host": "a", "cpus": 1, "memory_gb": 1, "pinned": True},
    ],
}
SMALL_VM = {"name": "new", "cpus": 1, "memory_gb": 1}
ENDPOINTS = ["GET cluster", "GET plans", "GET plans/1", "POST plans", "POST placements"]
ENDPOINTS += ["POST plans/1/approve", "POST plans/1/dismiss"]


def build_domain_xml(name, cpus=2):
    size = f"<memory unit='GiB'>1</memory><vcpu>{cpus}</vcpu>"
    return f"<domain type='test'><name>{name}</name>{size}<os><type>hvm</type></os></domain>"


@pytest.fixture
def serve_cluster(serve, tmp_path):
    def start_server(inventory=INVENTORY, **settings):
        (tmp_path / "cluster.json").write_text(json.dumps(inventory))
        return serve(placement={"inventory": tmp_path / "cluster.json"}, **settings)

    return start_server


@pytest.fixture
def driver(libvirt):
    """A connection to libvirt's test driver, whose state lasts in this process while any connection is open."""
    with closing(libvirt.open(DRIVER_URI)) as connection:
        yield connection


def test_placement_routes_require_operator_and_configuration(serve):
    server, client = serve()
    sender_token = issue_token(server, "agent", "sender")
    for method, path in map(str.split, ENDPOINTS):
        response = client.request(method, f"/api/v1/{path}")
        assert (response.status_code, response.json()["detail"][:23]) == (404, "placement is not set up")
        for token, status in ((sender_token, 403), ("wrong", 401)):
            headers = {"Authorization": f"Bearer {token}"}
            assert client.request(method, f"/api/v1/{path}", headers=headers).status_code == status
    assert client.get("/plans").status_code == 404
    assert "/plans" not in client.get("/silences").text


def test_place_vms_respects_constraints_and_rejects_invalid_vms(serve_cluster):
    _, client = serve_cluster()

    def post_placement(*vms, **fields):
        return client.post("/api/v1/placements", json={"vms": vms, **fields})

    response = post_placement(SMALL_VM | {"group": "db"}, {"xml": build_domain_xml("other"), "hosts": ["b"]}).json()
    assert response["placed"] == [{"vm": "new", "host": "c"}, {"vm": "other", "host": "b"}]
    assert [(host["host"], host["fits"]) for host in response["ranking"]] == [("c", True), ("a", False), ("b", False)]
    assert not response["started"]
    response = post_placement(SMALL_VM, {"xml": build_domain_xml("huge", 9)}).json()
    assert (response["placed"], response["why_unplaced"]) == ([], {"huge": "of the hosts, 3 have too few CPUs free"})
    for vm in (
        {"name": "x"},
        SMALL_VM | {"xml": build_domain_xml("x")},
        {"xml": "<domain"},
        SMALL_VM | {"hosts": ["z"]},
    ):
        assert post_placement(vm).status_code == 400
    assert post_placement(SMALL_VM | {"cpus": 0}).status_code == post_placement().status_code == 422
    assert "only be started from its `xml`" in post_placement(SMALL_VM, start=True).json()["detail"]
    assert "URI" in post_placement({"xml": build_domain_xml("x")}, start=True).json()["detail"]


def test_concurrent_starts_do_not_overcommit_host(serve_cluster, driver):
    server, client = serve_cluster({"hosts": [{"name": "kvm", "uri": DRIVER_URI, "cpus": 4, "memory_gb": 64}]})

    def start_vm(index):
        return client.post(
            "/api/v1/placements", json={"vms": [{"xml": build_domain_xml(f"vm{index}")}], "start": True}
        ).json()

    with ThreadPoolExecutor(8) as pool:
        (winner,) = (response["placed"][0]["vm"] for response in pool.map(start_vm, range(8)) if response["started"])
    assert {domain.name() for domain in driver.listAllDomains() if domain.isActive()} == {"test", winner}
    cluster_response = client.get("/api/v1/cluster")
    (host,) = cluster_response.json()["hosts"]
    assert (host["cpus"], host["allocated_cpus"], host["advice_only"]) == (4, 4, False)
    assert "test:" not in cluster_response.text
    with server.database.open_connection() as connection:
        log_entries = connection.execute(select(schema.plan_steps.c.author, schema.plan_steps.c.text)).all()
    assert log_entries == [("operator", f"Started {winner} on kvm")]


def test_plans_are_proposed_paginated_and_dismissed(serve_cluster, database_url, tmp_path):
    _, client = serve_cluster(database=database_url)
    first, second, third = (client.post("/api/v1/plans", json={"host": host}).json() for host in "abc")
    assert [(move["vm"], move["from"], move["to"]) for move in first["moves"]] == [("db-1", "a", "c")]
    assert (first["status"], first["why_unplaced"]) == ("advice", {"licence": "it is pinned"})
    page = client.get("/api/v1/plans?limit=2").json()
    assert page["plans"] == [third, second]
    assert client.get(f"/api/v1/plans?limit=2&cursor={page['next']}").json() == {"plans": [first], "next": None}
    path = f"/api/v1/plans/{first['id']}"
    assert "a has no libvirt URI" in client.post(f"{path}/approve").json()["detail"]
    dismissed = client.post(f"{path}/dismiss").json()
    assert (dismissed["status"], dismissed["steps"][-1]["author"]) == ("dismissed", "operator")
    assert client.get(path).json() == dismissed
    assert client.post(f"{path}/approve").status_code == 400
    assert client.get(f"/api/v1/plans/{2**53}").status_code == 404
    assert client.post("/api/v1/plans", json={"host": "z"}).status_code == 404
    (tmp_path / "cluster.json").write_text("{")
    assert "cluster.json" in client.get("/api/v1/cluster").json()["detail"]


def test_controller_uses_metrics_file(serve_cluster, tmp_path):
    (tmp_path / "metrics.toml").write_text('[orders]\nunit = "/s"')
    server, _ = serve_cluster(metrics_file=tmp_path / "metrics.toml")
    assert server.placement_controller.get_cached_snapshot().knowledge.about("orders").unit == "/s"


def test_cluster_marks_unreachable_host_and_lists_others(serve_cluster, tmp_path, libvirt):
    _, client = serve_cluster(
        {"hosts": [{"name": "kvm", "uri": DRIVER_URI}, {"name": "gone", "uri": f"test://{tmp_path}/no.xml"}]}
    )
    hosts = client.get("/api/v1/cluster").json()["hosts"]
    assert [(host["unwell"], host["reason"]) for host in hosts] == [
        (False, "no recent incidents"),
        (True, "is unreachable"),
    ]
    assert "none is migrated from or to 1 host: host &#39;gone&#39;" in client.get("/plans").text
