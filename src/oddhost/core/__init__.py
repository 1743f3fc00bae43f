"""Types and utilities that every layer uses.

This module imports nothing, so that importing one submodule never loads the dependencies of another.
"""
