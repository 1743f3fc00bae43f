"""Loading and validation of the server's settings."""

import os
from pathlib import Path

import pytest

from oddhost import OddhostError
from oddhost.server.bootstrap import load_or_create_first_token, open_database
from oddhost.server.config import load_config
from oddhost.server.store.database import Database


@pytest.mark.parametrize("name", ["no_data_seconds", "max_body_mb", "engine_memory_mb"])
def test_load_config_rejects_infinity(name):
    with pytest.raises(OddhostError, match=f"setting {name}"):
        load_config(None, **{name: "inf"})


@pytest.mark.parametrize("url", ["http://odd.example:port", "https://odd.example\n", "odd.example", "http://"])
def test_load_config_rejects_invalid_public_url(url):
    with pytest.raises(OddhostError, match="setting public_url"):
        load_config(None, public_url=url)


@pytest.mark.parametrize("directory_name", ["plain", "a%20b", "what?"])
def test_database_is_created_in_data_directory_with_special_characters(tmp_path, monkeypatch, directory_name):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with open_database(load_config(None, data=f"~/{directory_name}")):
        assert (tmp_path / "home" / directory_name / "oddhost.db").exists()


@pytest.mark.parametrize("password", ["top@secret", "top@secret/x", "top@secret?x"])
def test_database_url_with_unescaped_password_is_rejected_without_leaking_it(password):
    with pytest.raises(OddhostError, match="%40") as exception_info:
        Database(f"postgresql://oddhost:{password}@127.0.0.1/oddhost")
    assert "secret" not in str(exception_info.value)
    assert Database("postgresql://me@site:top%40secret@127.0.0.1/a?application_name=a@b").engine.url.host == "127.0.0.1"


def test_load_config_merges_tables_by_key(tmp_path, monkeypatch):
    path = tmp_path / "oddhost.toml"
    path.write_text('[prometheus]\nstep = "5s"\nselector = "file"\nusername = "file"', encoding="utf-8-sig")
    monkeypatch.setenv("ODDHOST_PROMETHEUS__SELECTOR", "environment")
    monkeypatch.setenv("ODDHOST_PROMETHEUS__USERNAME", "environment")
    section = load_config(path, prometheus={"username": "flag"}).prometheus
    assert (section.step, section.selector, section.username) == ("5s", "environment", "flag")
    assert load_config(None).prometheus.step == "60s"


def test_load_config_reads_pipe():
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "w") as writer:
        writer.write("port = 7")
    with open(read_descriptor):
        assert load_config(Path(f"/dev/fd/{read_descriptor}")).port == 7


def test_load_config_rejects_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        load_config(tmp_path / "missing.toml")


def test_first_token_with_invalid_utf8_is_rejected(tmp_path):
    (tmp_path / "token").write_bytes(b"secret\xff")
    with pytest.raises(OddhostError, match="not valid UTF-8"):
        load_or_create_first_token(load_config(None, data=tmp_path))
    with pytest.raises(OddhostError, match="setting token"):
        load_config(None, token=os.fsdecode(b"secret\xff"))
