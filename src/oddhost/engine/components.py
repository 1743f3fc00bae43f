"""The registration of the engine's components, from which the state arrays are composed.

The stages of feature extraction and of alerting depend on each other, so they are attributes of `MetricState` and
`HostState`, and loop.py calls them in a fixed order. Score components are independent, and need only an entry in
`SCORE_COMPONENTS`. Only a component's own module writes its state.
"""

from oddhost.engine.features.baseline import BaselineState, HostBaselineState
from oddhost.engine.features.calendar import CalendarState
from oddhost.engine.features.clock import ClockState
from oddhost.engine.features.exhaustion import ExhaustionState
from oddhost.engine.features.findings import FindingState
from oddhost.engine.features.flatline import FlatlineState
from oddhost.engine.features.load import HostLoadState, LoadState
from oddhost.engine.features.preprocessing import MetadataState, PreprocessingState, ValidityState
from oddhost.engine.features.scale import ScaleState
from oddhost.engine.features.seasonality import SeasonalityState
from oddhost.engine.features.trend import HostTrendState, TrendState
from oddhost.engine.feedback.classifier import ClassifierState
from oddhost.engine.feedback.suppression import SuppressionState
from oddhost.engine.incidents.alarm import AlarmState
from oddhost.engine.incidents.attribution import AttributionState, HostAttributionState
from oddhost.engine.incidents.history import HistoryState, HostHistoryState
from oddhost.engine.scoring import deviation_terms, svdd
from oddhost.engine.scoring.component import combine_components
from oddhost.engine.scoring.recurrence import HostRecurrenceState, RecurrenceState
from oddhost.engine.scoring.smoothing import ScoreState
from oddhost.engine.scoring.threshold import ThresholdState
from oddhost.engine.state import State, StateArray, StateLayout, declare_component

SCORE_COMPONENTS = (svdd.COMPONENT, deviation_terms.COMPONENT)


class MetricState(State):
    """One metric's state. Components with large tables come last, so that a record touches few memory pages."""

    metadata = declare_component(MetadataState)
    preprocessing = declare_component(PreprocessingState)
    baseline = declare_component(BaselineState)
    finding = declare_component(FindingState)
    flatline = declare_component(FlatlineState)
    trend = declare_component(TrendState)
    load = declare_component(LoadState)
    exhaustion = declare_component(ExhaustionState)
    attribution = declare_component(AttributionState)
    scale = declare_component(ScaleState)
    recurrence = declare_component(RecurrenceState)
    history = declare_component(HistoryState)
    seasonality = declare_component(SeasonalityState)


class HostState(State):
    """One host's state, apart from its metrics' and its fitted models."""

    clock = declare_component(ClockState)
    validity = declare_component(ValidityState)
    baseline = declare_component(HostBaselineState)
    trend = declare_component(HostTrendState)
    load = declare_component(HostLoadState)
    svdd = declare_component(svdd.SvddState)
    score = declare_component(ScoreState)
    classifier = declare_component(ClassifierState)
    suppression = declare_component(SuppressionState)
    alarm = declare_component(AlarmState)
    attribution = declare_component(HostAttributionState)
    calendar = declare_component(CalendarState)
    threshold = declare_component(ThresholdState)
    recurrence = declare_component(HostRecurrenceState)
    history = declare_component(HostHistoryState)


MetricStates = StateArray[MetricState]

METRIC_LAYOUT = StateLayout(MetricState, [component.metric_state for component in SCORE_COMPONENTS])
HOST_LAYOUT = StateLayout(HostState, [component.host_state for component in SCORE_COMPONENTS])
score_with_components, learn_with_components = combine_components(SCORE_COMPONENTS)
