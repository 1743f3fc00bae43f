import math

import pytest

from oddhost.core.errors import OddhostError
from oddhost.knowledge import Knowledge, get_sysstat_columns
from oddhost.sources.otlp.preset import HOST_METRICS_RULES
from oddhost.sources.prometheus.preset import NODE_EXPORTER_RULES

get_metadata = Knowledge().about

NAMES_BY_ROLE = {
    "demand": """
        net[eth0].rxkB/s | tcp.passive/s | node_network_receive_bytes_total{device="eth0"} | vm[a].txkB/s
        requests | qps | traffic | http_requests_total | http_requests_total{code="200",path="/errors"}
        RequestCount | NetworkIn | net_bytes_recv | net.if.in[eth0] | Network received throughput [KB/s]
        requestsPerSecond | http_request_duration_seconds_count | Invocations | mysql_queries
        http.server.request.duration.count/s | Transactions/sec
    """,
    "utilization": r"""
        cpu.%user | cpu.%idle | memory.%memused | fs[/].%fsused | disk[sda].%util | io.tps | vm[a].%cpu
        cpu | cpu_pct | CPUUtilization | CPU usage [%] | totalCpuUsage(%) | percentageMemory(%) | usedPartition
        cpu_usage_user | mem_used_percent | vfs.fs.size[/,pused] | system.cpu.util[,user] | FreeableMemory
        jvm_heap_used_bytes | process_open_fds | process_cpu_seconds_total | container_memory_working_set_bytes
        Disk read throughput [KB/s] | DiskWriteOps | Processor(_Total)\% Processor Time | gpu_utilization | cpu_p99
    """,
    "saturation": """
        cpu.%iowait | cpu.%steal | load.ldavg-1 | pressure.%smem | disk[sda].await | swap.pswpin/s | node_load1
        queue_length | queueDepth | VolumeQueueLength | replication_lag_seconds | kafka_consumergroup_lag | ReplicaLag
        load_average | system_load15 | system.cpu.load[all,avg1] | Load average (1m avg) | memory_pressure_some_avg10
        container_cpu_cfs_throttled_seconds_total | ThrottledRequests | cpu_usage_iowait | pending_requests
        disk_read_latency_ms | ApproximateAgeOfOldestMessage | swap_in | backlog
    """,
    "symptom": """
        net[eth0].rxerr/s | memory.oomkill/s | node_filesystem_readonly | errors | error_rate | http_5xx
        HTTPCode_Target_5XX_Count | http_requests_total{status="503"} | requests[http.response.status_code=500]/s
        failedRequests | net.if.in[eth0,errors] | latency | p99 | latency_p99_ms | Response time [ms] | Duration
        TargetResponseTime | http_request_duration_seconds{quantile="0.99"} | availability | success_rate
        probe_success | packet_loss(%) | StatusCheckFailed | queue_errors_total
    """,
    None: """
        m17 | load | value | totalMemory | mem_total | node_memory_MemTotal_bytes | cpu_count | cpu_temperature
        max_connections | kube_pod_container_resource_requests{resource="cpu"} | cpu_request | memory_limit_bytes
        request_timeout_seconds | http_4xx | http_requests_total{code="404"} | error_budget_remaining | oom_score
        http_request_duration_seconds_sum | http_request_duration_seconds_bucket{le="1"} | request_size_bytes
        go_gc_duration_seconds | backup_duration_seconds | tcp_time_wait | threads_waiting | train_loss
        air_pressure | queue_capacity | queue_messages_published_total | slow_queries | requests_in_flight
        CPUCreditBalance | node_timex_estimated_error_seconds | last_success_timestamp_seconds | cache_hit_ratio
    """,
}


@pytest.mark.parametrize("role", NAMES_BY_ROLE)
def test_role_follows_from_name(role):
    names = [name.strip() for line in NAMES_BY_ROLE[role].strip().splitlines() for name in line.split("|")]
    assert {name: get_metadata(name).role for name in names} == dict.fromkeys(names, role)


def test_every_metric_of_the_readers_has_a_role():
    names = [f"{activity}.{column}" for activity, columns in get_sysstat_columns().items() for column in columns]
    names += [rule.name.format("a") for rule in (*NODE_EXPORTER_RULES, *HOST_METRICS_RULES)]
    assert [name for name in names if get_metadata(name).role is None] == []


@pytest.mark.parametrize(
    ("limit", "names"),
    [
        (100, "cpu.%user disk[a].%util memory.%memused CPUUtilization cpu_pct disk_util_pct usedMemory(%)"),
        (1, "system.cpu.utilization system.memory.used.pct cpu_usage_ratio node_disk_io_time_seconds_total"),
        (0, "cpu.%idle cpu_usage_idle memory.kbavail disk_free_bytes node_cpu_seconds_total[idle]"),
        (None, "cpu.%nice %CPU process_cpu_percent cpu_usage mem_free_pct swap_used_kb mem_cached_pct error_pct"),
    ],
)
def test_limit_follows_from_name(limit, names):
    assert {name: get_metadata(name).limit for name in names.split()} == dict.fromkeys(names.split(), limit)


def test_cpu_has_a_limit_but_no_capacity():
    assert [get_metadata(name).capacity for name in ("cpu.%user", "cpu.%idle", "CPUUtilization")] == [None] * 3


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("availability", "down"),
        ("cachedMemory", "down"),
        ("queue_length", "up"),
        ("http_request_duration_seconds_count", "both"),
        ("disk_used_percent[/mnt/free]", "up"),
    ],
)
def test_bad_direction_agrees_with_role(name, bad):
    assert get_metadata(name).bad == bad


def test_overrides_set_and_remove_role_and_limit():
    overrides = {
        "m1": {"role": "utilization", "limit": 8},
        "m2": {"capacity": 50},
        "cpu.%user": {"role": "", "limit": math.inf},
    }
    knowledge = Knowledge(Knowledge(overrides).overrides)
    actual = [(knowledge.about(name).role, knowledge.about(name).limit) for name in overrides]
    assert actual == [("utilization", 8), (None, 50), (None, None)]
    with pytest.raises(OddhostError, match="role must be 'demand' or"):
        Knowledge({"m1": {"role": "load"}})


def test_full_scale_is_known_only_for_a_share_of_a_resource():
    names = ("cpu.%idle", "CPUUtilization", "cpu.%iowait", "cpu_usage_ratio", "memory.kbavail", "%CPU", "error_pct")
    assert [get_metadata(name).full_scale for name in names] == [100, 100, 100, 1, 0, 0, 0]
