"""Backtests: replay records through a detector and compare its output with labelled time ranges."""

from oddhost.evaluate.detector import Detector
from oddhost.evaluate.figures import Figures, figures_of
from oddhost.evaluate.labels import Label, read_labels
from oddhost.evaluate.operator import Operator
from oddhost.evaluate.replay import backtest
from oddhost.evaluate.results import Backtest, Round

__all__ = ["Backtest", "Detector", "Figures", "Label", "Operator", "Round", "backtest", "figures_of", "read_labels"]
