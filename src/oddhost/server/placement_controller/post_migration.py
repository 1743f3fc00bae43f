"""Follow-up of migrations: label the incidents that they cause as normal, and report the outcome of each plan."""

from collections.abc import Callable

from oddhost.core.incident import Incident, VerdictInput
from oddhost.core.time import MICROSECONDS_PER_SECOND
from oddhost.knowledge import Knowledge
from oddhost.server.placement_controller.journal import SYSTEM_AUTHOR, PlanJournal
from oddhost.server.placement_controller.migration_incidents import (
    LOOKBACK_US,
    find_explained_incidents,
    list_followed_migrations,
)
from oddhost.server.placement_controller.settings import PlacementSettings
from oddhost.server.store.incidents import get_incident
from oddhost.server.store.notifications import list_opening_events
from oddhost.server.store.silences import list_silences, truncate_silences
from oddhost.server.store.vm_migrations import list_pending_outcomes

LabelIncident = Callable[[str, VerdictInput, str], object]
"""Gives a verdict. The arguments are the incident's id, the verdict and a note."""


def label_migration_incidents(
    journal: PlanJournal, settings: PlacementSettings, knowledge: Knowledge, label_incident: LabelIncident, now_us: int
) -> None:
    """Label the incidents that migrations explain as normal, and end the silences of all others so that they page."""
    with journal.database.open_connection() as connection:
        if not (migrations := list_followed_migrations(connection, settings, now_us)):
            return
        unsent_events = list_opening_events(connection)  # Read first, so that a newer one does not seem unexplained.
        explained_incidents = find_explained_incidents(connection, settings, knowledge, now_us)
        active_silence_ids = {silence.id for silence in list_silences(connection, now_us)}
    explained_ids = {explained.incident.id for explained in explained_incidents}
    paging_hosts = {
        event.host for event in unsent_events if not (event.is_dismissed or event.incident_id in explained_ids)
    }
    silence_ids = active_silence_ids.intersection(
        silence_id
        for migration in migrations
        for host, silence_id in migration.silence_ids.items()
        if host in paging_hosts
    )
    if silence_ids:
        with journal.database.begin_transaction() as connection:
            truncate_silences(connection, silence_ids, now_us - 1)
    for explained in explained_incidents:
        if explained.is_final:
            incident, vm_names = explained.incident, sorted({migration.vm for migration in explained.migrations})
            cause = f"was caused by migrating {', '.join(vm_names)}"
            label_incident(
                incident.id, VerdictInput(anomalous=False, fault=None, author=SYSTEM_AUTHOR), f"This {cause}"
            )
            with journal.database.begin_transaction() as connection:
                text = f"Incident {incident.id} on {incident.host} {cause}, and is labelled normal"
                journal.append_log_entry(connection, explained.migrations[-1].plan_id, SYSTEM_AUTHOR, text)


def report_plan_outcomes(journal: PlanJournal, settings: PlacementSettings, now_us: int, *, full_scan: bool) -> None:
    """Record for each finished plan whether its incident ended.

    Without `full_scan`, only plans that moved a VM recently are read. That omits a plan only after an outage or a
    long migration.
    """
    since_us = 0 if full_scan else now_us - round(settings.outcome_seconds * MICROSECONDS_PER_SECOND) - LOOKBACK_US
    with journal.database.open_connection() as connection:
        pending_outcomes = list_pending_outcomes(connection, since_us)
        incidents = [get_incident(connection, pending.incident_id) for pending in pending_outcomes]
    for pending, incident in zip(pending_outcomes, incidents, strict=True):
        elapsed_seconds = (now_us - pending.last_move_end_us) / MICROSECONDS_PER_SECOND
        if outcome := _describe_outcome(incident, elapsed_seconds, settings.outcome_seconds):
            journal.update_plan(pending.plan_id, None, SYSTEM_AUTHOR, outcome, outcome=outcome)


def _describe_outcome(incident: Incident | None, elapsed_seconds: float, timeout_seconds: float) -> str | None:
    """Return the outcome as a sentence, or None if it is not decided yet."""
    if incident is None:
        return "The incident is no longer stored"
    if incident.end is None:
        if elapsed_seconds < timeout_seconds:
            return None
        return f"The incident had not ended {timeout_seconds / 60:g} min after the last move"
    if incident.ending in ("accepted", "new normal"):
        return "The incident did not end by itself: it was accepted as normal"
    if incident.ending == "gone":
        return "The incident did not end by itself: its host stopped sending data"
    return f"The incident ended within {elapsed_seconds // 60 + 1:.0f} min of the last move"
