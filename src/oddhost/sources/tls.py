"""TLS configuration for HTTP clients."""

import ssl
from pathlib import Path

from oddhost.core.errors import InputError


def create_ssl_context(ca_file: str | Path | None) -> ssl.SSLContext:
    """Create a client context that trusts the certificates in `ca_file`, or the system's if it is None."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except ssl.SSLError:
        raise InputError(str(ca_file), "holds no certificate in PEM form") from None
    except OSError as error:
        raise InputError(str(ca_file), error.strerror or "cannot be read") from None
