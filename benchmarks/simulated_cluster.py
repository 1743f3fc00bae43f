"""A synthetic cluster for control_loop.py: the demand of its VMs, its faults, and the agent's records."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
from scipy.signal import lfilter

from oddhost.placement.inventory import Inventory, InventoryHost, Vm

MINUTES_PER_DAY = 1_440  # All times in the simulation are in minutes.
START_TIME = datetime(2026, 3, 2, tzinfo=UTC)
HOST_CPUS, HOST_GB, VMS_PER_HOST, KB_PER_GB = 48, 192, 8, 2**20
OUTAGE_MINUTES = 30
GRADUAL_FAULT_KINDS = ("memory leak", "runaway process", "disk latency", "network errors")
FAULT_KINDS = (*GRADUAL_FAULT_KINDS, "no warning")
CPU, DISK, NETWORK, MEMORY = range(4)

# The number of events in a week, for 20 hosts.
FAILURES_PER_KIND, TRANSIENT_FAULTS_PER_KIND, NOISY_VM_COUNT = 2, 2, 6


@dataclass(frozen=True)
class SimulatedFault:
    """A fault that grows linearly from `start` to `end`. The host then fails if `peak` is 1, or else recovers."""

    kind: str
    host: str
    start: int
    end: int
    peak: float = 1.0


def apply_move(inventory: Inventory, vm_name: str, destination: str) -> Inventory:
    """Return a copy of `inventory` in which the VM runs on `destination`."""
    return replace(
        inventory, vms=tuple(replace(vm, host=destination) if vm.name == vm_name else vm for vm in inventory.vms)
    )


def minute_to_datetime(minute: int) -> datetime:
    return START_TIME + timedelta(minutes=minute)


class SimulatedCluster:
    """The demand, noise and faults, which no policy can change, so that all policies get the same input."""

    def __init__(self, seed: int, host_count: int = 20, warm_up_days: int = 4, days: int = 7) -> None:
        self._rng = rng = np.random.default_rng(seed)
        self.start, self.end = warm_up_days * MINUTES_PER_DAY, (warm_up_days + days) * MINUTES_PER_DAY
        names = [f"host-{number}" for number in range(host_count)]
        sizes = rng.choice([2, 4, 8], host_count * VMS_PER_HOST, p=[0.4, 0.45, 0.15]).tolist()
        self.inventory = Inventory(
            tuple(InventoryHost(name, HOST_CPUS, HOST_GB) for name in names),
            tuple(Vm(f"vm-{number}", names[number % host_count], cpus, 4 * cpus) for number, cpus in enumerate(sizes)),
        )
        self.demands = {vm.name: self._generate_demand(vm) for vm in self.inventory.vms}
        """The demand of each VM by resource and minute: CPUs, disk requests/s, network KB/s and GB of memory."""
        self._noise = {name: rng.standard_normal((4, self.end)) for name in names}
        self._times = pl.datetime_range(START_TIME, minute_to_datetime(self.end - 1), "1m", eager=True).alias("time")
        self.faults: list[SimulatedFault] = []

    def _generate_demand(self, vm: Vm) -> np.ndarray:
        rng, minutes = self._rng, np.arange(self.end)
        seasonality = 1 + rng.uniform(0.2, 0.6) * np.cos(2 * np.pi * (minutes / MINUTES_PER_DAY - rng.normal(0.6, 0.1)))
        drift = lfilter([0.15 * np.sqrt(1 - 0.98**2)], [1, -0.98], rng.standard_normal(self.end))
        load = seasonality * np.exp(drift + 0.08 * rng.standard_normal((3, self.end)))
        mean_demand = vm.cpus * rng.uniform((0.25, 10, 100), (0.6, 50, 800))
        memory = vm.memory_gb * rng.uniform(0.6, 0.9) * (1 + 0.03 * (seasonality - 1 + drift))
        return np.vstack([mean_demand[:, None] * load, memory])

    def add_random_events(self) -> "SimulatedCluster":
        rng, scale = self._rng, len(self.inventory.hosts) * (self.end - self.start) / (20 * 7 * MINUTES_PER_DAY)
        for kind in FAULT_KINDS * round(FAILURES_PER_KIND * scale):
            self._add_fault(kind, self._draw_duration(20, 360) if kind in GRADUAL_FAULT_KINDS else 0, 1.0)
        for kind in GRADUAL_FAULT_KINDS * round(TRANSIENT_FAULTS_PER_KIND * scale):
            self._add_fault(kind, self._draw_duration(5, 60), rng.uniform(0.3, 0.8))
        for name in rng.choice(list(self.demands), round(NOISY_VM_COUNT * scale)):
            self.scale_demand(name, rng.integers(3), self._draw_span(self._draw_duration(30, 180)), rng.uniform(4, 10))
        surge = self._draw_span(120)
        for name in self.demands:
            self.scale_demand(name, slice(MEMORY), surge, 1.6)
        return self

    def scale_demand(self, vm: str, resource: int | slice, minutes: slice, factor: float) -> None:
        self.demands[vm][resource, minutes] *= factor

    def _draw_duration(self, min_minutes: int, max_minutes: int) -> int:
        return round(min_minutes * (max_minutes / min_minutes) ** self._rng.random())

    def _draw_span(self, duration: int) -> slice:
        start = int(self._rng.integers(self.start, self.end - duration - OUTAGE_MINUTES))
        return slice(start, start + duration)

    def _add_fault(self, kind: str, duration: int, peak: float) -> None:
        while True:
            host, span = (
                self.inventory.hosts[self._rng.integers(len(self.inventory.hosts))].name,
                self._draw_span(duration),
            )
            others = (other for other in self.faults if other.host == host)
            if all(
                span.stop + OUTAGE_MINUTES < other.start or other.end + OUTAGE_MINUTES < span.start for other in others
            ):
                return self.faults.append(SimulatedFault(kind, host, span.start, span.stop, peak))

    def generate_records(self, host: str, vms: list[Vm], start: int, end: int) -> pl.DataFrame:
        """Return a record for each minute, with `vms` on `host`. While the host is down, all values are missing."""
        minutes, intensity = np.arange(start, end), {kind: np.zeros(end - start) for kind in FAULT_KINDS}
        is_down = np.zeros(end - start, bool)
        for fault in (fault for fault in self.faults if fault.host == host):
            fraction = (minutes - fault.start) / max(fault.end - fault.start, 1)
            intensity[fault.kind] += np.where((fraction >= 0) & (minutes < fault.end), fault.peak * fraction, 0)
            is_down |= (fault.peak == 1) & (fault.end <= minutes) & (minutes < fault.end + OUTAGE_MINUTES)
        metrics = self._compute_metrics(vms, slice(start, end), intensity, self._noise[host][:, start:end])
        columns = {name: np.where(is_down, np.nan, values) for name, values in metrics.items()}
        return pl.DataFrame({"time": self._times[start:end], "host": host, **columns})

    def _compute_metrics(
        self, vms: list[Vm], minutes: slice, intensity: dict, noise: np.ndarray
    ) -> dict[str, np.ndarray]:
        vm_demands = {vm.name: self.demands[vm.name][:, minutes].copy() for vm in vms}
        for vm in vms:
            vm_demands[vm.name][CPU] = 100 * np.minimum(vm_demands[vm.name][CPU], vm.cpus) / HOST_CPUS
        total = sum(vm_demands.values(), np.zeros_like(noise))
        system = 1 + 0.05 * total[CPU] + 0.2 * np.abs(noise[0])
        busy = _consume_headroom(np.minimum(total[CPU] + system, 100), intensity["runaway process"])
        memory = _consume_headroom(100 * (total[MEMORY] + 4) / (HOST_GB + 8), intensity["memory leak"])
        latency = (2 + total[DISK] / 500) * np.exp(0.15 * noise[1]) + 150 * intensity["disk latency"] ** 2
        errors = (noise[2] > 2.5) / 60 + 50 * intensity["network errors"] ** 2 * np.exp(0.3 * noise[2])
        steal = (0.2 + 30 * (busy / 100) ** 6) * np.exp(0.2 * noise[3])
        metrics = {
            "cpu.%user": busy - system,
            "cpu.%system": system,
            "cpu.%idle": 100 - busy,
            "memory.%memused": memory,
            "disk[sda].tps": total[DISK] + 5,
            "disk[sda].await": latency,
            "net[eth0].rxkB/s": total[NETWORK] + 10,
            "net[eth0].rxerr/s": errors,
        }
        for name, demand in vm_demands.items():
            columns = {
                "%cpu": demand[CPU],
                "kbrss": demand[MEMORY] * KB_PER_GB,
                "tps": demand[DISK],
                "rxkB/s": demand[NETWORK],
            }
            columns |= {"%steal": steal, "await": latency + 0.3}
            metrics |= {f"vm[{name}].{column}": values for column, values in columns.items()}
        return metrics


def _consume_headroom(percent: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    return percent + fraction * (100 - percent)
