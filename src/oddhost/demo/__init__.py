"""A real sysstat recording of a small web server, and labels for the four faults that were injected while it ran."""

from pathlib import Path

RECORDING = Path(__file__).with_name("recording.sadf.gz")
FAULTS = Path(__file__).with_name("faults.csv")
