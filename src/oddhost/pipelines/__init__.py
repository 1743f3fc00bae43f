"""The papers' own detection pipelines, which `scan` and `evaluate` can run in place of the engine.

`drift` turns readings into residuals. `methods` defines the feature and model stages of each pipeline, and `model`
trains them for one host. `host` drives those for a host's records, and `incidents` groups its alarms. `monitor`
provides the interface of `oddhost.Monitor`, and `serialization` its saved state.
"""
