"""The detection engine: one detector per host, on event time, with no I/O and no clock of its own."""
