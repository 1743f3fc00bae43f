"""The server's settings. Flags take precedence over environment variables, and those over the TOML file."""

import os
import tomllib
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from platformdirs import user_data_path
from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
    TomlConfigSettingsSource,
)

from oddhost.core.errors import InputError, OddhostError
from oddhost.core.time import SECONDS_PER_DAY
from oddhost.engine.settings import DEFAULT_SENSITIVITY, EngineSettings
from oddhost.knowledge import Knowledge
from oddhost.server.detection.options import ServiceOptions
from oddhost.server.notify.settings import NotifySettings, validate_http_url
from oddhost.server.placement_controller.settings import PlacementSettings
from oddhost.server.store.database import make_sqlite_url
from oddhost.sources.prometheus.history import DEFAULT_SINCE
from oddhost.sources.prometheus.puller import PullOptions

_config_path = ContextVar[Path | None]("config_path", default=None)
"""The file that `load_config` is reading. pydantic-settings chooses sources in a class method without arguments."""


class _TomlFileSource(TomlConfigSettingsSource):
    """A TOML source that accepts a byte-order mark or a pipe, and raises OSError for a missing file.

    The base class silently skips a path that is not a regular file.
    """

    def _read_files(self, files: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return tomllib.loads(files.read_text(encoding="utf-8-sig")) if files else {}


class ConfigSection(BaseModel):
    """The base class of a table in the settings. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class PushSection(ConfigSection):
    """The `[push]` table: settings of remote write and OTLP. See docs/pushing.md."""

    keep: tuple[str, ...] = ()
    max_series: int = Field(default=4_000_000, gt=0)


class PrometheusSection(ConfigSection):
    """The `[prometheus]` table: settings of the poller. See docs/prometheus.md."""

    url: str | None = Field(default=None, repr=False)  # It may contain a password.
    backfill: str = DEFAULT_SINCE
    step: str | int = "60s"
    selector: str | None = None
    queries: dict[str, str] = {}
    username: str | None = None
    password: SecretStr | None = None
    password_file: Path | None = None
    bearer_token: SecretStr | None = None
    bearer_token_file: Path | None = None
    headers: dict[str, SecretStr] = {}
    ca_file: Path | None = None

    def build_pull_options(self, host_label: str) -> PullOptions:
        """Convert these settings to the options of the Prometheus client, with the secrets in plain text."""
        return PullOptions(
            **self.model_dump(exclude={"url", "backfill", "password", "bearer_token", "headers"}),
            password=self.password.get_secret_value() if self.password else None,
            bearer_token=self.bearer_token.get_secret_value() if self.bearer_token else None,
            headers={name: value.get_secret_value() for name, value in self.headers.items()},
            host_label=host_label,
        )


class ServerConfig(BaseSettings):
    """The settings of `oddhost serve`.

    Each field is a key of the TOML file and, with the prefix `ODDHOST_`, an environment variable. The table in
    docs/service.md describes them, and a test checks that it lists exactly these fields.
    """

    model_config = SettingsConfigDict(
        env_prefix="ODDHOST_", env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", allow_inf_nan=False
    )

    data: Path = Field(default_factory=lambda: user_data_path("oddhost"))
    database: SecretStr | None = None
    listen: str = "127.0.0.1"
    port: int = Field(default=8460, ge=0, le=65_535)
    public_url: str | None = None
    token: SecretStr | None = None
    tls_certificate: Path | None = None
    tls_key: Path | None = None

    timezone: str | None = None
    sensitivity: float = DEFAULT_SENSITIVITY
    mute: tuple[str, ...] = ()
    metrics_file: Path | None = None

    grace_seconds: float = Field(default=ServiceOptions.grace, ge=0, le=3_600)
    no_data_seconds: float = Field(default=ServiceOptions.no_data_after, gt=0)
    keep_records_days: float = Field(default=ServiceOptions.keep_records / SECONDS_PER_DAY, gt=0, le=100_000)
    keep_incidents_days: float = Field(default=ServiceOptions.keep_incidents / SECONDS_PER_DAY, gt=0, le=100_000)
    max_hosts: int = Field(default=ServiceOptions.max_hosts, gt=0)
    max_metrics: int = Field(default=ServiceOptions.max_metrics, gt=0, le=20_000)
    max_body_mb: float = Field(default=32, gt=0)
    engine_memory_mb: float | None = Field(default=None, gt=0)

    ray: str | None = None
    shards: int | None = Field(default=None, gt=0, le=1_024)

    host_label: str = "instance"
    prometheus: PrometheusSection = PrometheusSection()
    notify: NotifySettings = NotifySettings()
    push: PushSection = PushSection()
    placement: PlacementSettings = PlacementSettings()

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Return the sources in order of precedence. Tables are merged by key."""
        return init_settings, env_settings, _TomlFileSource(settings_cls, _config_path.get())

    @field_validator("data")
    @classmethod
    def _expand_user(cls, data: Path) -> Path:
        """Expand `~`, which no shell has done for a value from the TOML file."""
        return Path(os.path.expanduser(data))

    @field_validator("public_url")
    @classmethod
    def _validate_public_url(cls, url: str | None) -> str | None:
        return None if url is None else validate_http_url(url)

    @field_validator("token")
    @classmethod
    def _validate_token(cls, token: SecretStr | None) -> SecretStr | None:
        """Reject invalid bytes, which Python decodes from an environment variable as lone surrogates."""
        if token:
            try:
                token.get_secret_value().encode()
            except UnicodeEncodeError:
                raise ValueError("it is not valid UTF-8") from None
        return token

    @property
    def database_url(self) -> str:
        """The `database` setting, or else the URL of the SQLite file in the data directory."""
        return self.database.get_secret_value() if self.database else str(make_sqlite_url(self.data / "oddhost.db"))

    @property
    def max_body_bytes(self) -> int:
        """The `max_body_mb` setting in bytes."""
        return int(self.max_body_mb * 1e6)

    @property
    def url(self) -> str:
        """The console's base URL: `public_url`, or else the URL of the listening socket."""
        if self.public_url:
            return self.public_url.rstrip("/")
        scheme = "https" if self.tls_certificate else "http"
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.listen, self.listen)
        return f"{scheme}://[{host}]:{self.port}" if ":" in host else f"{scheme}://{host}:{self.port}"

    def build_service_options(self) -> ServiceOptions:
        """Convert the settings to the options of the detection service. This reads `metrics_file`."""
        knowledge = Knowledge.from_file(self.metrics_file) if self.metrics_file else Knowledge()
        return ServiceOptions(
            engine=EngineSettings(self.timezone, knowledge, self.sensitivity, self.mute),
            grace=self.grace_seconds,
            no_data_after=self.no_data_seconds,
            keep_records=self.keep_records_days * SECONDS_PER_DAY,
            keep_incidents=self.keep_incidents_days * SECONDS_PER_DAY,
            max_hosts=self.max_hosts,
            max_metrics=self.max_metrics,
            max_cache_bytes=None if self.engine_memory_mb is None else int(self.engine_memory_mb * 1e6),
        )


def load_config(path: Path | None, **flags: Any) -> ServerConfig:
    """Load and validate the settings.

    Parameters
    ----------
    path : Path or None
        The TOML file, if any.
    **flags
        Settings from the command line. A value of None means that the flag was not given.

    Raises
    ------
    OddhostError
        If the file is not valid TOML or a setting is invalid. The message omits the value, which may be a secret.
    """
    reset_token = _config_path.set(path)
    try:
        return ServerConfig(**{name: value for name, value in flags.items() if value is not None})
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(str(path), f"not valid TOML: {error}") from None
    except SettingsError as error:
        raise OddhostError(f"the environment: {error}") from None
    except ValidationError as error:
        first_error = error.errors()[0]
        message = "there is no such setting" if first_error["type"] == "extra_forbidden" else first_error["msg"]
        raise OddhostError(f"setting {'.'.join(map(str, first_error['loc']))}: {message}") from None
    finally:
        _config_path.reset(reset_token)
