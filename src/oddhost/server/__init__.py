"""The service: ingestion, detection, notifications, storage, the HTTP API and the console.

This module imports nothing, so that `oddhost.server.client` works without the `server` extra.
"""
