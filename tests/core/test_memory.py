import pytest

from oddhost.core.memory import get_available_memory

KB = 2**10


def write_memory_files(root, *, groups="0::/", overcommit=0, **files):
    """Write a fake /proc and /sys/fs/cgroup under `root`."""
    texts = {
        "proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:    8000 kB\nCommitLimit: 4500 kB\nCommitted_AS: 4000 kB\n",
        "proc/sys/vm/overcommit_memory": f"{overcommit}\n",
        "proc/self/cgroup": groups + "\n",
    } | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("settings", "expected_bytes"),
    [
        ({}, 8000 * KB),
        ({"overcommit": 2}, 500 * KB),
        ({"groups": "0::/a/b", "a/b/memory.max": "max\n", "a/memory.max": "5000\n", "a/memory.current": "1000"}, 4000),
        ({"groups": "0::/", "memory.max": "1000\n", "memory.current": "1200\n"}, 0),
        (
            {
                "groups": "3:cpu:/x\n2:memory:/docker/unseen",
                "memory/memory.limit_in_bytes": "7000",
                "memory/memory.usage_in_bytes": "500",
            },
            6500,
        ),
    ],
)
def test_get_available_memory_returns_lowest_limit(tmp_path, settings, expected_bytes):
    assert get_available_memory(write_memory_files(tmp_path, **settings)) == expected_bytes
