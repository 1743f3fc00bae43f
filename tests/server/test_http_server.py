import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from oddhost import OddhostError
from oddhost.server.config import ServerConfig
from oddhost.server.detection.worker import DetectionWorker
from oddhost.server.http_server import open_http_server
from tests.servers import wait_until


def test_server_starts_with_defaults_and_creates_private_token_file(serve):
    server, client = serve()
    assert client.get("/healthz", headers={"Authorization": ""}).json() == {"status": "ok"}
    assert stat.S_IMODE((server.config.data / "token").stat().st_mode) == 0o600
    with pytest.raises(OddhostError, match="another oddhost is serving"):
        serve()


def test_server_exits_with_error_when_worker_fails(tmp_path, monkeypatch):
    with open_http_server(ServerConfig(data=tmp_path, port=0)) as http_server, ThreadPoolExecutor(1) as pool:
        run_future = pool.submit(http_server.run)
        wait_until(lambda: http_server.uvicorn_server.started)
        monkeypatch.setattr(DetectionWorker, "process_entries", lambda *_: 1 / 0)
        with pytest.raises(OddhostError, match="the worker failed"):
            run_future.result(30)
