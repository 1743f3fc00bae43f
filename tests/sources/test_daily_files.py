import lzma
import os
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from oddhost import InputError, InputWarning, read
from oddhost.sources import stream

DAILY_FILE = lzma.decompress(Path(__file__).with_name("sysstat").joinpath("memory-fault.sa.xz").read_bytes())


@pytest.mark.filterwarnings("error")
def test_read_skips_text_copy_of_binary_day(program, tmp_path):
    binary = tmp_path / "sa03"
    subprocess.run([program("sar"), "-o", binary, "1", "2"], check=True, capture_output=True)
    environment = os.environ | {"TZ": "JST-9", "LC_ALL": "C", "S_TIME_FORMAT": "ISO"}
    text = subprocess.run([program("sar"), "-A", "-f", binary], check=True, capture_output=True, env=environment).stdout
    expected = read(binary)
    (tmp_path / "sar03").write_bytes(text)
    (tmp_path / "sa03.xz").write_bytes(lzma.compress(binary.read_bytes()))
    assert expected.height == 2
    assert read(tmp_path).equals(expected)


def test_prefetch_emits_warnings_in_file_order(program, write_file, tmp_path):
    program("sadf")
    for number, content in enumerate(
        [DAILY_FILE[:-9], b"", DAILY_FILE[: len(DAILY_FILE) // 8], DAILY_FILE[:50], DAILY_FILE[: len(DAILY_FILE) // 8]],
        1,
    ):
        write_file(content, f"sa0{number}")
    with pytest.warns(InputWarning) as caught, pytest.raises(InputError, match="sa04: is corrupt"):
        read(tmp_path)
    assert [Path(str(warning.message).partition(":")[0]).name for warning in caught] == ["sa01", "sa02", "sa03"]


def test_interrupt_leaves_no_thread_or_temporary_file(program, write_file, tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    program("sadf")
    days, threads = {write_file(DAILY_FILE, f"sa0{number}") for number in range(1, 7)}, set(threading.enumerate())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt), stream(sorted(days), progress=raise_interrupt):
        pass
    assert set(threading.enumerate()) <= threads
    assert set(tmp_path.iterdir()) == days
