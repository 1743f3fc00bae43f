"""The refusal of a Ray without token authentication. Ray is a stub, so no test starts or contacts a cluster."""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import Mock, patch

import pytest

from oddhost.core.errors import OddhostError
from oddhost.core.ray_cluster import connect_to_ray


@pytest.mark.parametrize(
    ("version", "address", "auth_mode", "is_refused"),
    [
        ("2.51.2", "local", "", True),
        ("2.9.0", "auto", "token", True),
        ("2.51.2", "auto", "", False),
        ("2.52.0", "local", "", False),
        ("3.0.0.dev0", "auto", "token", False),
    ],
)
def test_connect_to_ray_refuses_version_that_ignores_token(monkeypatch, version, address, auth_mode, is_refused):
    ray = Mock(__spec__=ModuleSpec("ray", None))
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr("importlib.metadata.version", lambda _: version)
    with patch.dict(os.environ, RAY_AUTH_MODE=auth_mode):
        if is_refused:
            with pytest.raises(OddhostError, match=rf"needs Ray 2\.52 .* got {version}"), connect_to_ray(address):
                pass
        else:
            with connect_to_ray(address):
                pass
    assert ray.init.called != is_refused
