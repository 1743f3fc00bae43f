"""The limits within which automatic mode may drain hosts."""

DEFAULT_MIN_INCIDENT_SECONDS = 300.0
DEFAULT_COOL_DOWN_SECONDS = 1_800.0
DEFAULT_MAX_DISRUPTED_FRACTION = 0.2


def check_disruption_budget(
    host_count: int,
    unhealthy_hosts: set[str],
    drained_hosts: set[str],
    host: str,
    seconds_since_last_move: float | None,
    cool_down_seconds: float = DEFAULT_COOL_DOWN_SECONDS,
    max_disrupted_fraction: float = DEFAULT_MAX_DISRUPTED_FRACTION,
) -> str | None:
    """Return the reason why `host` must not be drained now, or None if the budget allows it.

    Unhealthy hosts count as well as drained ones. Otherwise a fleet-wide event would drain the first hosts that it
    affects. `seconds_since_last_move` is None if no VM has been moved.
    """
    disrupted_count = len({host, *unhealthy_hosts, *drained_hosts})
    max_disrupted_count = max(1, int(max_disrupted_fraction * host_count + 1e-9))
    if disrupted_count > max_disrupted_count:
        return (
            f"{disrupted_count} of {host_count} hosts are unhealthy or drained, "
            f"and automatic mode stops above {max_disrupted_count}"
        )
    if seconds_since_last_move is not None and seconds_since_last_move < cool_down_seconds:
        return f"the last move was less than {cool_down_seconds:g} s ago"
    return None
