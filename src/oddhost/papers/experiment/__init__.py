"""The papers' experiment on this machine: record two campaigns of injected faults, and compare detectors on them.

`planning` determines the campaigns to record, and `recording` records one while `workload` runs. `comparison`
evaluates the detectors on the recordings, and `results` formats the figures.
"""
