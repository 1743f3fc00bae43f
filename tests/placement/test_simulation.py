from benchmarks.simulated_cluster import OUTAGE_MINUTES, VMS_PER_HOST, SimulatedCluster, SimulatedFault
from benchmarks.simulated_policies import AutomaticPolicy, ThresholdPolicy
from benchmarks.simulated_run import FAILING_HOST, NoActionPolicy


def test_automatic_policy_prevents_downtime_that_thresholds_miss():
    cluster = SimulatedCluster(3, host_count=10, warm_up_days=3, days=1)
    cluster.end = cluster.start + 600
    cluster.faults += [
        SimulatedFault("memory leak", "host-0", cluster.start, cluster.start + 120),
        SimulatedFault("disk latency", "host-1", cluster.start + 480, cluster.start + 570),
    ]
    no_action, threshold, automatic = (
        NoActionPolicy(cluster).simulate(),
        ThresholdPolicy(cluster, 80).simulate(),
        AutomaticPolicy(cluster).simulate(),
    )
    downtime_per_failure = OUTAGE_MINUTES * VMS_PER_HOST
    assert (no_action.downtime, no_action.moves) == (
        {"memory leak": downtime_per_failure, "disk latency": downtime_per_failure},
        {},
    )
    assert threshold.downtime["memory leak"] == 0
    assert threshold.downtime["disk latency"] >= downtime_per_failure
    assert 0 < automatic.downtime.total() < 1
    assert automatic.moves[FAILING_HOST] >= 2 * VMS_PER_HOST
