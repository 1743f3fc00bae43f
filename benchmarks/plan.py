"""Measure the wall-clock time of the command `oddhost plan --evacuate` on generated clusters.

python benchmarks/plan.py
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VM_SIZES = [(1, 2), (2, 4), (2, 8), (4, 8), (4, 16), (8, 32)]
# The arguments of generate_cluster.
CASES = {
    "362 hosts of 8 VMs, with free capacity": (362, 8, 0.5, False),
    "The same, so full that other VMs must be displaced": (362, 8, 0.12, True),
    "The same, with almost no free capacity": (362, 8, 0.03, True),
    "3,620 hosts of 8 VMs, with free capacity": (3_620, 8, 0.5, False),
    "3,620 hosts, so full that other VMs must be displaced": (3_620, 8, 0.12, True),
    "36 hosts of 200 VMs, with just enough free capacity": (36, 200, 0.06, False),
}


def generate_cluster(
    host_count: int, vms_per_host: int, max_free_fraction: float, has_large_vms: bool, seed: int
) -> dict[str, list[dict]]:
    """Generate an inventory in which a third of the VMs are in anti-affinity groups.

    The free capacity of each host is at most `max_free_fraction` of its allocation. With `has_large_vms`, the host
    to evacuate has only the two largest VM sizes.
    """
    rng, cluster = random.Random(seed), {"hosts": [], "vms": []}
    for host in range(host_count):
        sizes = [rng.choice(VM_SIZES[-2:] if has_large_vms and not host else VM_SIZES) for _ in range(vms_per_host)]
        cpus, memory = (sum(column) * (1 + rng.uniform(0, max_free_fraction)) for column in zip(*sizes, strict=True))
        cluster["hosts"].append({"name": f"host-{host}", "cpus": int(cpus), "memory_gb": int(memory)})
        for number, (cpus, memory) in enumerate(sizes):
            vm = {"name": f"vm-{host}-{number}", "host": f"host-{host}", "cpus": cpus, "memory_gb": memory}
            cluster["vms"].append(vm | ({"group": f"app-{host // 5}-{number}"} if number % 3 == 0 else {}))
    return cluster


def time_plan_command(cluster: dict[str, list[dict]]) -> tuple[float, dict]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "cluster.json")
        path.write_text(json.dumps(cluster))
        command = [sys.executable, "-m", "oddhost", "plan", "--inventory", path, "--evacuate", "host-0", "--json"]
        start_time, output = time.perf_counter(), subprocess.check_output(command)
        return time.perf_counter() - start_time, json.loads(output)


def main() -> None:
    print("| Cluster | Median | Slowest | Moves | Unplaced | Proven optimal |\n|---|--:|--:|--:|--:|--:|")
    for name, parameters in CASES.items():
        seconds, plans = zip(
            *(time_plan_command(generate_cluster(*parameters, seed)) for seed in range(5)), strict=True
        )
        moves, unplaced = (statistics.fmean(len(plan[column]) for plan in plans) for column in ("moves", "unplaced"))
        optimal_count = sum(plan["proven_best"] for plan in plans)
        times = f"{statistics.median(seconds):.2f} s | {max(seconds):.2f} s"
        print(f"| {name} | {times} | {moves:g} | {unplaced:g} | {optimal_count} of {len(plans)} |", flush=True)


if __name__ == "__main__":
    main()
