"""The detector of a scan or a backtest: its options, and its creation from them and from a saved state."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from oddhost.core.errors import OddhostError
from oddhost.core.time import get_timezone
from oddhost.engine.monitor import Monitor
from oddhost.engine.serialization.signature import read_pipeline_name
from oddhost.engine.settings import DEFAULT_SENSITIVITY
from oddhost.knowledge import Knowledge, compile_name_pattern

if TYPE_CHECKING:
    from oddhost.pipelines.monitor import PaperMonitor

DEFAULT_DETECTOR = "default"

AnyMonitor: TypeAlias = "Monitor | PaperMonitor"


@dataclass(frozen=True, kw_only=True)
class DetectorOptions:
    """The detector to run, and its settings. A setting that is omitted keeps the value in the saved state.

    Parameters
    ----------
    sensitivity : float, optional
        Approximate number of false-positive incidents per week on a busy host, from 0.1 to 20. A new state starts at 3.
    mute : str or sequence of str, default=()
        Patterns of metric names to exclude from detection, with `*` and `?` as wildcards. They are added to the
        patterns in the saved state.
    clear_mutes : bool, default=False
        Whether to remove the saved state's mute patterns before `mute` is applied.
    metrics_file : str or path-like, optional
        TOML file of metric metadata. A saved state must have been created with the same metadata.
    detector : {"default", "aad", "had", "bayesian", "subspace", "ufklda"}, default="default"
        The engine, or one of the papers' pipelines. A pipeline supports neither `sensitivity` nor Ray. A saved state
        must be of the same detector.
    published : bool, default=False
        Whether to run the pipeline as its paper does, on raw values and not on drift-corrected features.
    """

    sensitivity: float | None = None
    mute: str | Sequence[str] = ()
    clear_mutes: bool = False
    metrics_file: str | os.PathLike[str] | None = None
    detector: str = DEFAULT_DETECTOR
    published: bool = False

    @property
    def uses_engine(self) -> bool:
        """Whether the detector is the engine, as opposed to one of the papers' pipelines."""
        return self.detector == DEFAULT_DETECTOR

    @property
    def mute_patterns(self) -> tuple[str, ...]:
        """The patterns of `mute`, as a tuple."""
        return (self.mute,) if isinstance(self.mute, str) else tuple(self.mute)


def open_monitor(state_path: Path | None, timezone: str | None, options: DetectorOptions) -> AnyMonitor:
    """Load the monitor at `state_path`, or create one if there is no such file, and apply `options` to it."""
    if not options.uses_engine and options.sensitivity is not None:
        raise OddhostError(f"--detector {options.detector} takes no --sensitivity")
    if options.uses_engine and options.published:
        raise OddhostError("--published requires --detector with one of the papers' pipelines")
    knowledge = Knowledge.from_file(Path(options.metrics_file)) if options.metrics_file else None
    if state_path is None or not state_path.exists():
        monitor = _create_monitor(timezone, knowledge, options)
    else:
        monitor = load_monitor(state_path, timezone, knowledge)
        _check_detector(monitor, state_path, options)
    mute = dict.fromkeys([*(() if options.clear_mutes else monitor.mute), *options.mute_patterns])
    if not isinstance(monitor, Monitor):
        if set(mute) != set(monitor.mute):
            raise OddhostError(
                f"{state_path} is a state of a pipeline, whose muted metrics cannot change; "
                "omit --mute and --clear-mutes, or start a new state"
            )
        return monitor
    if options.sensitivity is not None:
        monitor.sensitivity = options.sensitivity
    if options.mute_patterns or options.clear_mutes:
        monitor.mute = mute
    return monitor


def load_monitor(state_path: Path, timezone: str | None, knowledge: Knowledge | None = None) -> AnyMonitor:
    """Load the state of any detector. It must have been created with `timezone` and `knowledge`, if they are given."""
    monitor: AnyMonitor
    if read_pipeline_name(state_path) is None:
        monitor = Monitor.load(state_path, threads=_count_usable_cpus())
    else:
        from oddhost.pipelines.monitor import PaperMonitor  # scikit-learn takes a second to import.

        monitor = PaperMonitor.load(state_path)
    _check_compatible(monitor, state_path, timezone, knowledge)
    return monitor


def format_settings(monitor: AnyMonitor) -> list[str]:
    """Return a line for each non-default setting, so that one that comes from a saved state is not overlooked."""
    lines = []
    if not isinstance(monitor, Monitor):
        lines.append(f"Detector: {monitor.method}{', as published' if monitor.published else ''}")
    elif monitor.sensitivity != DEFAULT_SENSITIVITY:
        lines.append(f"Sensitivity: {monitor.sensitivity:g}")
    if monitor.mute:
        lines.append(f"Muted: {', '.join(monitor.mute)}")
    return lines


def format_unmatched_mutes(options: DetectorOptions, metric_names: Collection[str]) -> list[str]:
    """Return a warning for each mute pattern that matches none of `metric_names`, and so is probably mistyped."""
    return [
        f"--mute {pattern} matches no metric in these records"
        for pattern in options.mute_patterns
        if not any(map(compile_name_pattern(pattern).fullmatch, metric_names))
    ]


def _check_compatible(monitor: AnyMonitor, state_path: Path, timezone: str | None, knowledge: Knowledge | None) -> None:
    """Reject a change of time zone or metric metadata, which would invalidate the learned baselines."""
    saved_timezone = str(get_timezone(monitor.timezone))
    if timezone and timezone != saved_timezone:
        raise OddhostError(
            f"{state_path} uses the time zone {saved_timezone}, not {timezone}; omit --timezone, or start a new state"
        )
    if knowledge and knowledge.overrides != monitor.knowledge.overrides:
        raise OddhostError(
            f"{state_path} was created with different metric metadata; omit --metrics-file, or start a new state"
        )


def _check_detector(monitor: AnyMonitor, state_path: Path, options: DetectorOptions) -> None:
    """Reject a state of another detector, or of the other reading of the same pipeline."""
    saved = (DEFAULT_DETECTOR, False) if isinstance(monitor, Monitor) else (monitor.method, monitor.published)
    if saved != (options.detector, options.published):
        saved_flags, flags = _format_flags(*saved), _format_flags(options.detector, options.published)
        raise OddhostError(
            f"{state_path} is a state of {saved_flags}, not of {flags}; pass {saved_flags}, or start a new state"
        )


def _format_flags(detector: str, published: bool) -> str:
    return f"--detector {detector}{' --published' if published else ''}"


def _create_monitor(timezone: str | None, knowledge: Knowledge | None, options: DetectorOptions) -> AnyMonitor:
    if options.uses_engine:
        return Monitor(timezone=timezone, knowledge=knowledge, threads=_count_usable_cpus())
    from oddhost.pipelines.monitor import PaperMonitor  # scikit-learn takes a second to import.

    return PaperMonitor(
        options.detector, published=options.published, timezone=timezone, mute=options.mute, knowledge=knowledge
    )


def _count_usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
