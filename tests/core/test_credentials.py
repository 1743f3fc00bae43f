import pytest

from oddhost import InputError, OddhostError
from oddhost.core.credentials import load_token, read_secret_file


def test_read_secret_file_strips_bom_and_whitespace(tmp_path):
    (tmp_path / "secret").write_text("\ufeff pässword\r\n", encoding="utf-8")
    assert read_secret_file(tmp_path / "secret") == "pässword"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"secret\xff", "not valid UTF-8"),
        ("secret\u00e9".encode(), "must hold a token"),
        (b"secret\nsecret", "must hold a token"),
        (b"", "must hold a token"),
        (b"secret" * 20_000, "too large"),
    ],
    ids=["invalid bytes", "not ASCII", "two lines", "empty", "too large"],
)
def test_load_token_rejects_invalid_file_without_quoting_it(tmp_path, content, cause):
    (tmp_path / "token").write_bytes(content)
    with pytest.raises(InputError, match=cause) as error:
        load_token(tmp_path / "token")
    assert "secret" not in error.value.cause


def test_load_token_prefers_file_to_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("ODDHOST_TOKEN", " from-environment\n")
    (tmp_path / "token").write_text("from-file\n")
    assert (load_token(tmp_path / "token"), load_token()) == ("from-file", "from-environment")
    with pytest.raises(InputError, match="No such file"):
        load_token(tmp_path / "missing")


def test_load_token_distinguishes_blank_from_invalid_variable(monkeypatch):
    monkeypatch.setenv("ODDHOST_TOKEN", " ")
    assert load_token() is None
    monkeypatch.setenv("ODDHOST_TOKEN", "secret\udcff")
    with pytest.raises(OddhostError, match="ODDHOST_TOKEN must hold a token"):
        load_token()
