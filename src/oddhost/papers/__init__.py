"""Reproductions of the two papers that oddhost is based on: Pannu's dissertation and the UFKLDA article.

- `reproduce` runs the experiments of `semi_supervised`, `dissertation` and `article` on generated and public data.
- `faults` injects faults into this machine.
- `experiment` records campaigns of injected faults, and compares the detectors on them.

This file must import nothing, because the fault workers load it at start-up.
"""
