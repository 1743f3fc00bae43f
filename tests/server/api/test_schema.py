"""Requests generated from the OpenAPI schema cause no server error, and the responses match the schema."""

import os
import subprocess
import sys
from pathlib import Path

from tests.server.processes import create_faulty_host, post_records

HOOKS = """
import schemathesis

schemathesis.serializer("application/x-protobuf")(lambda _, value: ascii(value).encode())
"""


def test_api_passes_schemathesis_checks(serve, database_url, tmp_path):
    server, client = serve(database=database_url)
    post_records(client, create_faulty_host().to_frame(0, 14))
    # Schemathesis cannot generate protobuf, so the push routes receive arbitrary bytes.
    (tmp_path / "hooks.py").write_text(HOOKS)
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance,ignored_auth"
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{client.base_url}/openapi.json"),
        *("--header", f"Authorization: Bearer {server.first_token}", "--include-path-regex", "^(/api)?/v1/"),
        *("--checks", checks, "--phases", "examples,fuzzing", "--max-examples", "10", "--seed", "1"),
    ]
    result = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"SCHEMATHESIS_HOOKS": "hooks"}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    assert client.get("/healthz").is_success
