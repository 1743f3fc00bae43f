import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oddhost.agent import spool as spool_module
from oddhost.agent.spool import Spool
from oddhost.core.errors import InputError
from tests.agent.support import limit_file_size, make_record


def read_bodies(spool):
    return [entry.body for entry in spool.read_oldest(10**6, 10**9)]


def generate_random_bodies(count):
    return [random.Random(number).randbytes(1000) for number in range(count)]


@given(st.lists(st.sampled_from(["add", "add", "remove", "reopen"]), max_size=20))
def test_spool_is_fifo_queue_across_restarts(tmp_path_factory, steps):
    path, expected = tmp_path_factory.mktemp("queue") / "spool", []
    spool = Spool(path, 10**6, pytest.fail)
    for number, step in enumerate(steps):
        if step == "add":
            expected.append(b"%d" % number)
            spool.append(expected[-1])
        elif step == "reopen":
            spool.close()
            spool = Spool(path, 10**6, pytest.fail)
        elif expected:
            spool.remove_through(spool.read_oldest(2, 100)[-1].sequence_number)
            del expected[:2]
        assert (read_bodies(spool), len(spool)) == (expected, len(expected))
    spool.close()


def test_full_spool_drops_oldest_and_logs_count(tmp_path):
    messages, added = [], generate_random_bodies(3000)
    with closing(Spool(tmp_path / "spool", 10**6, messages.append)) as spool:
        for body in added:
            spool.append(body)
        kept = read_bodies(spool)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 1.4e6
    assert len(kept) > 600
    assert kept == added[-len(kept) :]
    full_warning, dropped_warning = messages
    assert "is full; dropping its oldest" in full_warning
    assert f"dropped {3000 - len(kept):,} records" in dropped_warning
    assert (tmp_path / "spool").stat().st_mode & 0o077 == 0


def test_spool_queues_in_memory_when_disk_is_full(tmp_path):
    messages, added = [], generate_random_bodies(6)
    with closing(Spool(tmp_path / "spool", 10**6, messages.append)) as spool:
        spool.append(added[0])
        with limit_file_size(1):
            for body in added[1:5]:
                spool.append(body)
            queued = spool.read_oldest(10, 10**6)
            spool.remove_through(queued[1].sequence_number)
            remaining = read_bodies(spool)
        spool.append(added[5])
    assert ([entry.body for entry in queued], remaining) == (added[:5], added[2:5])
    assert ["in memory instead" in messages[0], *messages[1:]] == [True, "The spool can be written again."]
    with closing(Spool(tmp_path / "spool", 10**6, pytest.fail)) as spool:
        assert read_bodies(spool) == added[2:]


def test_spool_memory_queue_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(spool_module, "_MAX_UNSAVED_BYTES", 5500)
    messages, added = [], generate_random_bodies(20)
    with closing(Spool(tmp_path / "spool", 10**6, messages.append)) as spool:
        with limit_file_size(1):
            for body in added:
                spool.append(body)
        assert read_bodies(spool) == added[-5:]
    assert "dropped 15 records" in messages[-1]


def test_spool_locks_file(tmp_path):
    for _ in ("new", "reopened"):
        with closing(Spool(tmp_path / "spool", 10**6, pytest.fail)), pytest.raises(InputError, match="another agent"):
            Spool(tmp_path / "spool", 10**6, pytest.fail)


def test_spool_rejects_foreign_file_without_changing_it(tmp_path):
    (tmp_path / "notes").write_text("Not a database at all. " * 10)
    with closing(sqlite3.connect(tmp_path / "other.db")) as database:
        database.execute("CREATE TABLE records (host)")
    for path in list(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(InputError, match="choose another"):
            Spool(path, 10**6, pytest.fail)
        assert path.read_bytes() == before


def test_spool_of_release_0_1_0_opens_with_all_records(tmp_path):
    """Release 0.1.0 wrote the fixture: it appended five records, and removed the first two."""
    path = Path(shutil.copy(Path(__file__).with_name("spool-0.1.0.db"), tmp_path))
    expected = [make_record(index, **{"vm[größe].%cpu": 0.5}).to_json().encode() for index in range(2, 6)]
    with closing(Spool(path, 10**6, pytest.fail)) as spool:
        assert (read_bodies(spool), len(spool)) == (expected[:3], 3)
        spool.append(expected[3])
        assert spool.read_oldest(10, 10**6) == list(enumerate(expected, 3))
