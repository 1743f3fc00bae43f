"""A host's event time: its record count, its sampling interval and its warm-up."""

from oddhost.core.jit import compile_subroutine
from oddhost.core.time import MICROSECONDS_PER_SECOND, NEVER_US
from oddhost.engine import parameters as params
from oddhost.engine.state import State, declare_scalar


class ClockState(State, name="clock"):
    """Per host."""

    first_us = declare_scalar(int, "Time of the first record")
    last_us = declare_scalar(int, "Time of the latest record", default=NEVER_US)
    warm_from_us = declare_scalar(int, "Time of the first record with a score", default=NEVER_US)
    record_count = declare_scalar(int, "Records evaluated, without the one in progress")
    stale_count = declare_scalar(int, "Records skipped because they were no later than last_us")
    misdated_count = declare_scalar(int, "Records that were discarded because their times were too late")
    interval = declare_scalar(float, "Streaming median of the seconds between records", default=1.0)
    gap_start_us = declare_scalar(int, "Time of the record before the latest long gap", default=NEVER_US)
    gap_end_us = declare_scalar(int, "Time of the record after that gap", default=NEVER_US)
    gap_record_count = declare_scalar(int, "Record count before that gap")


@compile_subroutine
def is_after_long_gap(clock: ClockState, time_us: int) -> bool:
    """Return whether a record is so far ahead that its time may be wrong, unless a gap has just been noted."""
    min_gap = max(params.LONG_GAP, params.LONG_GAP_INTERVALS * clock.interval)
    is_long = time_us - clock.last_us > min_gap * MICROSECONDS_PER_SECOND
    follows_gap = (
        clock.gap_end_us != NEVER_US and clock.record_count - clock.gap_record_count < params.GAP_MERGE_RECORDS
    )
    return is_long and clock.record_count > 0 and not follows_gap


@compile_subroutine
def is_in_unconfirmed_gap(clock: ClockState, time_us: int) -> bool:
    """Return whether a record shows that the few records after a long gap, or the host's first few, were too late."""
    if clock.record_count - clock.gap_record_count >= params.GAP_CONFIRMATION_RECORDS:
        return False
    end_us = clock.first_us if clock.gap_end_us == NEVER_US else clock.gap_end_us
    return clock.gap_start_us < time_us < end_us - params.LONG_GAP * MICROSECONDS_PER_SECOND // 2


def start_gap(clock: ClockState, end_us: int) -> None:
    """Note a long gap from the latest record to `end_us`."""
    clock.gap_start_us, clock.gap_end_us, clock.gap_record_count = clock.last_us, end_us, clock.record_count


def set_skipped_counts(clock: ClockState, stale_count: int, misdated_count: int) -> None:
    """Carry the counts of skipped records over to a state that has been rolled back."""
    clock.stale_count, clock.misdated_count = stale_count, misdated_count


def cancel_gap(clock: ClockState) -> None:
    """Go back to the start of the latest long gap."""
    clock.last_us = clock.gap_end_us = clock.gap_start_us
    clock.gap_record_count = clock.record_count - params.GAP_CONFIRMATION_RECORDS
    if clock.warm_from_us > clock.last_us:
        clock.warm_from_us = NEVER_US


@compile_subroutine
def advance_clock(clock: ClockState, time_us: int) -> bool:
    """Move to a record's time, and return whether the estimate of the interval was updated."""
    is_updated = False
    if clock.record_count == 0:
        clock.first_us = time_us
    else:
        elapsed = (time_us - clock.last_us) / MICROSECONDS_PER_SECOND
        max_factor = 1e9 if clock.record_count == 1 else 1 + max(2 / clock.record_count, params.INTERVAL_MIN_STEP)
        interval = min(max(elapsed, clock.interval / max_factor), clock.interval * max_factor)
        is_updated = interval != clock.interval or clock.record_count == 1
        clock.interval = interval
    clock.last_us = time_us
    is_old_enough = time_us - clock.first_us >= params.WARM_UP_SECONDS * MICROSECONDS_PER_SECOND
    if clock.warm_from_us == NEVER_US and clock.record_count >= params.WARM_UP_RECORDS and is_old_enough:
        clock.warm_from_us = time_us
    return is_updated


@compile_subroutine
def count_record(clock: ClockState, is_stale: bool) -> None:
    """Count a record as evaluated or as stale."""
    clock.stale_count += is_stale
    clock.record_count += not is_stale


def rewind_clock(clock: ClockState, next_us: int) -> None:
    """Go back to one interval before `next_us`, so that a copy of a detector can replay old records."""
    clock.last_us = next_us - int(clock.interval * MICROSECONDS_PER_SECOND) - 1
