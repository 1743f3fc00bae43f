"""Readers of sysstat recordings, which give the same frame for every format.

This module imports nothing, because the agent uses `activities` and must not load Polars.
"""
