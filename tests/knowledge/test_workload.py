import pytest

from oddhost.knowledge import Knowledge, workload


@pytest.mark.parametrize(
    ("name", "expected_classes"),
    [
        ("cpu.%user", set()),
        ("cpu.%idle", {"headroom"}),
        ("disk[sda].await", {"contention"}),
        ("net[eth0].rxerr/s", {"contention", "error"}),
        ("edac_corrected", {"error"}),
        ("net[backdrop0].rxkB/s", {"network traffic", "throughput"}),
        ("interrupts.intr/s", {"throughput"}),
    ],
)
def test_classes_follow_from_name_without_device(name, expected_classes):
    is_in_class = {
        "contention": workload.is_contention_metric(name),
        "error": workload.is_error_metric(name),
        "network traffic": workload.is_network_traffic_metric(name),
        "throughput": workload.is_throughput_metric(name, Knowledge()),
        "headroom": workload.is_headroom_metric(name, Knowledge()),
    }
    assert {name for name in is_in_class if is_in_class[name]} == expected_classes


def test_parse_vm_metric_allows_brackets_and_dots_in_vm_name():
    assert workload.parse_vm_metric("vm[web[1].example].rxkB/s") == ("web[1].example", "rxkB/s")
    assert workload.parse_vm_metric("net[eth0].rxkB/s") is None
