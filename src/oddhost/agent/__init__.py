"""The agent, which collects this host's metrics and records or sends them.

It runs on every monitored host, so it imports no large library: no NumPy, Polars, Pydantic or httpx.
"""
