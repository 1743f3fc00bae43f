from tests.servers import find_free_port, wait_until


def test_poller_error_is_shown_only_after_login(serve):
    server, client = serve(prometheus={"url": f"http://127.0.0.1:{find_free_port()}"})
    wait_until(lambda: server.poller.error)
    assert "Polling Prometheus failed" in client.get("/").text
    assert "oddhost_pull_failing 1.0" in client.get("/metrics").text
    assert "Prometheus" not in client.get("/login", headers={"Authorization": ""}).text
