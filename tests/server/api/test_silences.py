from hypothesis import given
from hypothesis import strategies as st

from oddhost.server.store import silences
from tests.server.credentials import issue_auth_headers

PATH = "/api/v1/silences"
FUTURE_TIME = "2999-01-01T00:00:00Z"


def test_silences_are_created_listed_and_ended(serve, database_url):
    server, client = serve(database=database_url)
    request_body = {"hosts": "db[1]-* 日本", "end": FUTURE_TIME, "note": "<b>kernel</b>"}
    active = client.post(PATH, json=request_body, headers=issue_auth_headers(server, "night-shift", "operator")).json()
    assert active == active | request_body | {"author": "night-shift", "maintenance": True}
    scheduled = {"hosts": "web", "start": "2998-01-01T02:00:00+02:00", "end": FUTURE_TIME, "maintenance": False}
    scheduled = client.post(PATH, json=scheduled).json()
    assert (scheduled["start"], scheduled["maintenance"]) == ("2998-01-01T00:00:00Z", False)
    assert client.get(PATH).json() == {"silences": [active, scheduled]}
    delete_statuses = [
        client.delete(f"{PATH}/{silence['id']}").status_code for silence in (active, scheduled, active, scheduled)
    ]
    assert delete_statuses == [204, 204, 204, 404]
    assert client.get(PATH).json() == {"silences": []}
    with server.database.open_connection() as connection:
        (stored,) = silences.list_silences(connection, 0)
    assert stored.covers("db[1]-a 日本", stored.start_us)


def matches_pattern(pattern, host):
    return silences.Silence(1, pattern, 0, 1, True, None, None).covers(host, 0)


def test_backslash_escapes_only_wildcards():
    hosts = ["*", "web", "a?", "ab", r"\\AD\pc", "db[1]"]
    for pattern, expected_hosts in {
        "*": hosts,
        r"\*": ["*"],
        r"a\?": ["a?"],
        "a?": ["a?", "ab"],
        r"\\AD\pc": [r"\\AD\pc"],
        r"\\AD\\*": [r"\\AD\pc"],
        "db[?]": ["db[1]"],
    }.items():
        assert [host for host in hosts if matches_pattern(pattern, host)] == expected_hosts


@given(st.lists(st.text("*?\\[]a", min_size=1, max_size=4), min_size=5, unique=True))
def test_escape_glob_matches_only_its_host(hosts):
    for host in hosts:
        assert [other for other in hosts if matches_pattern(silences.escape_glob(host), other)] == [host]


def test_invalid_silences_are_rejected(serve, monkeypatch):
    server, client = serve()
    valid_silence = {"hosts": "web", "end": FUTURE_TIME}
    for invalid_fields in (
        {"hosts": ""},
        {"hosts": "a\0"},
        {"note": "x" * 2_001},
        {"end": "2999-01-01T00:00:00"},
        {"end": "2001-01-01T00:00:00Z"},
        {"end": "9999-12-31T23:59:59-12:00"},
        {"author": "another"},
    ):
        assert client.post(PATH, json=valid_silence | invalid_fields).status_code in (400, 422), invalid_fields
    assert client.delete(f"{PATH}/{2**70}").status_code == 422
    assert (
        client.post(PATH, json=valid_silence, headers=issue_auth_headers(server, "agent", "sender")).status_code == 403
    )
    monkeypatch.setattr(silences, "MAX_SILENCES", 1)
    assert [client.post(PATH, json=valid_silence).status_code for _ in range(2)] == [201, 400]
