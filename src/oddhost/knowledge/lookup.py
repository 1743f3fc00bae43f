"""Metadata lookup by metric name: user overrides first, then the built-in table, then inference from the name."""

import fnmatch
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from oddhost.core.errors import InputError, OddhostError
from oddhost.knowledge.inference import infer_metadata
from oddhost.knowledge.metadata import MetricMetadata
from oddhost.knowledge.table import find_builtin_metadata

# Metric names change with containers and disks, so a long-running process must bound its cache.
_MAX_CACHED_NAMES = 65_536
_INFINITE_LIMITS = {"low": -math.inf, "high": math.inf}


class Knowledge:
    """Metric metadata by name, with optional overrides.

    Parameters
    ----------
    overrides : mapping of str to mapping, default=None
        Maps a metric name, or a pattern with `*` and `?`, to the fields of `MetricMetadata` that it replaces.
        Brackets are ordinary characters. A later pattern takes precedence over an earlier one, and an exact name
        over all patterns.

    Attributes
    ----------
    overrides : dict of str to dict
        The validated overrides. They are valid strict JSON: None stands for no limit or no subsystem.

    Raises
    ------
    OddhostError
        If an override has an unknown field or an invalid value.
    """

    def __init__(self, overrides: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self.overrides: dict[str, dict[str, Any]] = {}
        if overrides:
            from oddhost.knowledge.overrides import validate_override

            self.overrides = {name: validate_override(name, settings) for name, settings in overrides.items()}
        self._pattern_overrides = [
            (compile_name_pattern(name), settings)
            for name, settings in self.overrides.items()
            if {"*", "?"} & set(name)
        ]
        self._cache: dict[str, MetricMetadata] = {}

    @classmethod
    def from_file(cls, path: str | Path) -> Self:
        """Read overrides from a TOML file.

        Parameters
        ----------
        path : str or Path
            A UTF-8 file with one table for each metric name or pattern.

        Returns
        -------
        Knowledge
            The built-in metadata with the file's overrides.

        Raises
        ------
        InputError
            If the file cannot be read, is not valid TOML, or contains an invalid override.
        """
        try:
            return cls(tomllib.loads(Path(path).read_text(encoding="utf-8-sig")))
        except OSError as error:
            raise InputError(str(path), error.strerror or str(error)) from None
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise InputError(str(path), f"not valid TOML: {error}") from None
        except OddhostError as error:
            raise InputError(str(path), str(error)) from None

    def about(self, name: str) -> MetricMetadata:
        """Return the metadata of a metric.

        Parameters
        ----------
        name : str
            The metric's name, which may include a `[device]` or `{labels}`.

        Returns
        -------
        MetricMetadata
            The metadata, with default values in the fields that are unknown.
        """
        if name not in self._cache:
            if len(self._cache) >= _MAX_CACHED_NAMES:
                self._cache.clear()
            self._cache[name] = self._apply_overrides(name)
        return self._cache[name]

    def _apply_overrides(self, name: str) -> MetricMetadata:
        settings: dict[str, Any] = {}
        for pattern, pattern_settings in self._pattern_overrides:
            if pattern.fullmatch(name):
                settings |= pattern_settings
        settings |= self.overrides.get(name, {})
        fields: dict[str, Any] = {
            key: _INFINITE_LIMITS.get(key) if value is None else value for key, value in settings.items()
        }
        if "least_change" in fields:  # a stated value applies as it is
            fields = {"relative_least_change": 0.0, "may_be_fraction": False} | fields
        if "capacity" in fields:
            fields.setdefault("limit", fields["capacity"])
        return replace(get_default_metadata(name), **fields)


@lru_cache(_MAX_CACHED_NAMES)
def get_default_metadata(name: str) -> MetricMetadata:
    """Return the metadata of the metric `name` without any user overrides."""
    return find_builtin_metadata(name) or infer_metadata(name)


@lru_cache(1024)
def compile_name_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a glob pattern in which only `*` and `?` are special, since many metric names contain brackets."""
    return re.compile(fnmatch.translate(pattern.replace("[", "[[]")))
