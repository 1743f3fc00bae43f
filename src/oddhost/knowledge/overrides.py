"""Validation of user-supplied metric metadata. This module imports Pydantic, so import it lazily."""

import math
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from oddhost.core.errors import OddhostError
from oddhost.knowledge.metadata import BadDirection, MetricKind, Role


def _treat_as_none(unset_value: object) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value == unset_value else value)


class MetadataOverride(BaseModel):
    """The fields of `MetricMetadata` that a user can override. Each description is used in error messages."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    subsystem: Annotated[str | None, _treat_as_none("")] = Field(default=None, description="a string")
    unit: str = Field(default="", description="a string")
    kind: MetricKind | None = Field(default=None, description="'gauge' or 'counter'")
    low: Annotated[float | None, _treat_as_none(-math.inf)] = Field(default=None, description="a number")
    high: Annotated[float | None, _treat_as_none(math.inf)] = Field(default=None, description="a number")
    bad: BadDirection = Field(default="both", description="'up' or 'down' or 'both'")
    least_change: float = Field(default=0.0, ge=0, description="a number of at least 0")
    relative_least_change: float = Field(default=0.0, ge=0, description="a number of at least 0")
    capacity: Annotated[float | None, _treat_as_none(math.inf)] = Field(default=None, description="a number")
    limit: Annotated[float | None, _treat_as_none(math.inf)] = Field(default=None, description="a number")
    resource: str = Field(default="", description="a string")
    label: str = Field(default="", description="a string")
    role: Annotated[Role | None, _treat_as_none("")] = Field(
        default=None, description="'demand' or 'utilization' or 'saturation' or 'symptom'"
    )


def validate_override(name: str, settings: object) -> dict[str, Any]:
    """Validate the `settings` for the metric name or pattern `name`, and return the fields that they set.

    The result is valid strict JSON: an infinite limit and an empty subsystem become None.
    """
    if not isinstance(settings, Mapping):
        raise OddhostError(f'{name!r} is not a table of settings; start one with ["metric name"]')
    try:
        override = MetadataOverride.model_validate(dict(settings))
    except ValidationError as error:
        first_error = error.errors()[0]
        message = _describe_invalid_setting(name, str(first_error["loc"][0]), first_error["input"])
        raise OddhostError(f"metric {name!r}: {message}") from None
    if override.low is not None and override.high is not None and override.low > override.high:
        raise OddhostError(f"metric {name!r}: low ({override.low:g}) is above high ({override.high:g})")
    return {key: getattr(override, key) for key in settings}


def _describe_invalid_setting(name: str, key: str, value: object) -> str:
    fields = MetadataOverride.model_fields
    if key in fields:
        return f"{key} must be {fields[key].description}, got {value!r}"
    # TOML parses the header [io.tps] as the table `tps` inside the table `io`.
    hint = f'quote a name with dots: ["{name}.{key}"]' if isinstance(value, Mapping) else ", ".join(fields)
    return f"unknown setting {key!r} ({hint})"
