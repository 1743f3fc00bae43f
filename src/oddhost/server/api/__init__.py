"""The HTTP API: JSON routes, the push protocols, `/metrics` and `/healthz`."""
