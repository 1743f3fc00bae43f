"""Verdicts, and what the engine learns from them."""
