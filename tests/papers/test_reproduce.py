import re

from oddhost.cli import run_command


def test_reproduce_command_writes_tables_and_figures(tmp_path):
    assert run_command(["reproduce", str(tmp_path / "out"), "--quick"]) == 0
    page = (tmp_path / "out/results.md").read_text(encoding="utf-8")
    figure_names = re.findall(r"!\[.*?\]\((.*?)\)", page)
    assert len(figure_names) >= 4 <= page.count("| --- |")
    assert all((tmp_path / "out" / name).read_bytes().startswith(b"\x89PNG") for name in figure_names)


def test_reproduce_command_rejects_incomplete_data_directory(tmp_path, capsys):
    assert run_command(["reproduce", str(tmp_path / "out"), "--data", str(tmp_path)]) == 1
    assert "has no kuncheva" in capsys.readouterr().err
