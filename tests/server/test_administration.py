"""Operating a server: its commands, tokens, TLS, settings and systemd unit."""

import os
import re
import ssl
import stat
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from oddhost import OddhostError
from oddhost.server.config import ServerConfig, load_config
from tests.cli.conftest import oddhost  # noqa: F401
from tests.engine.synthetic import to_datetime
from tests.server.processes import (
    ODDHOST_COMMAND,
    create_faulty_host,
    fetch_incidents,
    post_records,
    run_server_process,
)
from tests.servers import run_process

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_cli(request):
    return request.getfixturevalue("oddhost")


def make_auth_headers(token):
    return {"Authorization": f"Bearer {token.strip()}"}


def test_serve_keeps_token_out_of_logs_and_exits_cleanly_on_sigterm(tmp_path, run_cli):
    data_directory = tmp_path / "data"
    with run_server_process(data_directory, stderr=subprocess.PIPE) as (process, client):
        token = (data_directory / "token").read_text().strip()
        link = run_cli("token", "link", "--data", data_directory).out.strip()
        assert link == f"{client.base_url}/login?token={token}"
        client.get(link)
        file_modes = {stat.S_IMODE(path.stat().st_mode) for path in data_directory.glob("oddhost.db*")}
        assert (stat.S_IMODE(data_directory.stat().st_mode), file_modes) == (0o700, {0o600})
        process.terminate()
        process.wait(60)
        output = process.stdout.read() + process.stderr.read()
    assert process.returncode == 0
    assert str(data_directory / "token") in output
    assert token not in output
    assert "Traceback" not in output


def test_serve_prints_login_link_with_public_url_to_terminal(tmp_path):
    master_fd, terminal_fd = os.openpty()
    command = [*ODDHOST_COMMAND, "serve", "--port", 0, "--data", tmp_path, "--public-url", "https://odd.example/"]
    with run_process(command, stdout=terminal_fd, env=os.environ | {"ODDHOST_TOKEN": "a+b"}), open(master_fd) as output:
        os.close(terminal_fd)
        assert output.readline().strip() == "Console: https://odd.example"
        assert output.readline().split()[-1] == "https://odd.example/login?token=a%2Bb"


def test_tokens_have_roles_and_can_be_revoked(serve, database_url, run_cli):
    server, client = serve(database=database_url)
    options = ("--data", server.config.data, "--database", database_url)
    operator = make_auth_headers(run_cli("token", "add", "ana", *options).out)
    sender = make_auth_headers(run_cli("token", "add", "pump", "--sender", *options).out)
    assert [line.split()[::2] for line in run_cli("token", "list", *options).out.splitlines()[1:]] == [
        ["operator", "ana"],
        ["sender", "pump"],
    ]
    assert client.post("/api/v1/records", json=[], headers=sender).status_code == 200
    for path in ("incidents", "incidents/x", "verdicts", "hosts", "suggestions"):
        assert client.get(f"/api/v1/{path}", headers=sender).status_code == 403
    assert client.post("/api/v1/verdicts", json={"incident": "x", "anomalous": True}, headers=sender).status_code == 403
    assert client.delete("/api/v1/verdicts/x", headers=sender).status_code == 403
    assert client.get("/api/v1/hosts", headers=operator).status_code == 200
    assert run_cli("token", "revoke", "ana", *options).status == 0
    assert client.get("/api/v1/hosts", headers=operator).status_code == 401
    assert "already" in run_cli("token", "add", "pump", *options).error
    assert "printable" in run_cli("token", "add", "a\udcff", *options).error
    assert "no token named" in run_cli("token", "revoke", "ana", *options).error
    assert "no server has run" in run_cli("token", "add", "bo", "--data", "mistyped").error


def test_verdict_command_works_against_server(serve, run_cli, monkeypatch):
    server, client = serve()
    post_records(client, create_faulty_host().to_frame())
    command = ("verdict", "--server", client.base_url)
    monkeypatch.setenv("ODDHOST_TOKEN", "wrong")
    assert "ODDHOST_TOKEN" in run_cli(*command, "--list").error
    monkeypatch.setenv("ODDHOST_TOKEN", run_cli("token", "add", "ana", "--data", server.config.data).out)
    first = run_cli(*command, fetch_incidents(client)[-1]["id"], "--fault", "deploy", "--json").json
    assert (first["author"], fetch_incidents(client)[-1]["fault"]) == ("ana", "deploy")
    range_options = ("--host", "web", "--start", to_datetime(45), "--end", to_datetime(46))
    second = run_cli(*command, *range_options, "--normal", "--json").json
    assert run_cli(*command, "--list", "--json").json == [first, second]
    assert run_cli(*command, "--withdraw", first["id"]).out.startswith("Withdrew")
    assert run_cli(*command, "--list", "--json").json == [second]
    assert len(run_cli(*command, "--suggest", "--json").json) == len(server.service.get_suggestions())
    assert "no incident 'gone'" in run_cli(*command, "gone", "--real").error


def test_serve_supports_tls_and_names_configuration_errors(serve, program, tmp_path):
    def create_certificate(name, *options):
        certificate, key = tmp_path / f"{name}.pem", tmp_path / f"{name}.key"
        arguments = "req -x509 -newkey rsa:2048 -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
        command = [program("openssl"), *arguments.split(), "-out", certificate, "-keyout", key, *options]
        subprocess.run(command, check=True, capture_output=True)
        return certificate, key

    certificate, key = create_certificate("a", "-nodes")
    other_certificate, encrypted_key = create_certificate("b", "-passout", "pass:secret")
    for certificate_path, key_path, expected_message in [
        (other_certificate, key, "not this certificate's"),
        (other_certificate, encrypted_key, "passphrase"),
        (certificate, None, "and its key"),
        (None, key, "needs tls_certificate"),
        (certificate, tmp_path / "absent", "absent"),
    ]:
        with pytest.raises((OddhostError, OSError), match=expected_message):
            serve(tls_certificate=certificate_path, tls_key=key_path)
    url = serve(tls_certificate=certificate, tls_key=key)[0].config.url
    assert url.startswith("https://")
    ssl_context = ssl.create_default_context(cafile=certificate)
    assert httpx.get(f"{url}/healthz", verify=ssl_context, trust_env=False).is_success


def test_serve_names_missing_extra(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    assert "oddhost[server]" in run_cli("serve", "--port", 0, "--data", "data").error


def test_load_config_prefers_flags_then_environment_then_file(tmp_path, monkeypatch):
    path = tmp_path / "oddhost.toml"
    path.write_text('port = 1\nmax_hosts = 1\nmax_metrics = 1\n[prometheus]\nurl = "http://127.0.0.1:1"')
    for name, value in {"PORT": "2", "MAX_HOSTS": "2", "PROMETHEUS__URL": "http://127.0.0.1:2"}.items():
        monkeypatch.setenv(f"ODDHOST_{name}", value)
    config = load_config(path, port=3)
    assert (config.port, config.max_hosts, config.max_metrics) == (3, 2, 1)
    assert config.prometheus == ServerConfig(prometheus={"url": "http://127.0.0.1:2"}).prometheus


def test_docs_list_exactly_the_settings():
    section = (ROOT / "docs/service.md").read_text(encoding="utf-8").split("\n## Settings\n")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE))
    assert set(re.findall(r"`\[*(\w+)", first_cells)) == set(ServerConfig.model_fields)


def test_systemd_accepts_unit_file(program, tmp_path):
    unit = tmp_path / "oddhost.service"
    unit.write_text((ROOT / "deploy/oddhost.service").read_text().replace("/opt/oddhost/bin/oddhost", "/bin/true"))
    result = subprocess.run([program("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0
    assert unit.name not in result.stderr
