"""Dispatch of incident events: read them, decide which messages to send, and queue these in one transaction."""

from collections import defaultdict
from collections.abc import Iterable

from oddhost.core.incident import NO_DATA, NOT_EVALUATED, WHOLE_FEED, Incident, compute_stable_id
from oddhost.core.time import MICROSECONDS_PER_SECOND, SECONDS_PER_HOUR
from oddhost.server.notify.delivery import Outbox
from oddhost.server.notify.messages import MessageBuilder
from oddhost.server.notify.stages import (
    GROUP_WINDOW_US,
    DispatchReason,
    PendingIncident,
    apply_grouping,
    apply_migration_silences,
    apply_silences,
)
from oddhost.server.store import notifications
from oddhost.server.store.database import Connection, Database
from oddhost.server.store.notifications import Notification, OpenIncidentRow, OpeningEvent
from oddhost.server.store.outbox import Message
from oddhost.server.store.silences import Silence, list_silences
from oddhost.server.store.vm_migrations import list_recent_migrations

_FLEET_MEMBERSHIP_US = SECONDS_PER_HOUR * MICROSECONDS_PER_SECOND
"""A host counts towards the fleet size for this long after its last record."""
_DEFERRED_REASONS = (DispatchReason.SILENCED, DispatchReason.GROUP_WAIT)


def dispatch_events(
    database: Database, outbox: Outbox, builder: MessageBuilder, group_wait_us: int, now_us: int
) -> dict[str, DispatchReason]:
    """Queue the messages that are due, and return the decision for each pending incident, by id.

    This function is not thread-safe.
    """
    # Decide outside the write transaction, so that ingestion does not wait for SQLite's single writer meanwhile.
    with database.open_connection() as connection:
        closed_ids = notifications.list_closed_incident_ids(connection)
        dispatch = _DispatchRound(connection, builder, group_wait_us, now_us)
        dispatch.dispatch_pending_incidents()
        dispatch.update_firing_notifications()
    handled_ids = [
        incident_id
        for incident_id in dict.fromkeys([*dispatch.reasons, *closed_ids])
        if dispatch.reasons.get(incident_id) not in _DEFERRED_REASONS
    ]
    if handled_ids or dispatch.messages:
        with database.begin_transaction() as connection:
            notifications.mark_events_handled(connection, handled_ids)
            # An incident that has reopened since the decisions were made keeps that event.
            reopened_ids = [incident_id for incident_id in handled_ids if incident_id in dispatch.reopened_us]
            notifications.mark_events_handled(connection, reopened_ids, is_reopening=True)
            notifications.save_notifications(connection, dispatch.get_changed_notifications())
            dropped_counts = outbox.enqueue_messages(connection, dispatch.messages, now_us)
        outbox.record_overflow(dropped_counts)
    return dispatch.reasons


class _DispatchRound:
    """The decisions of one dispatch. It reads the database and does not write to it.

    Attributes
    ----------
    reasons : dict of str to DispatchReason
        The decision for each pending incident, by id.
    messages : list of Message
        The messages to queue, in order.
    reopened_us : dict of str to int
        The time of each unhandled `reopened` event, by incident id.
    """

    def __init__(self, connection: Connection, builder: MessageBuilder, group_wait_us: int, now_us: int) -> None:
        self._connection, self._builder = connection, builder
        self._group_wait_us, self._now_us = group_wait_us, now_us
        self._notifications = notifications.list_firing_notifications(connection)
        events = {event.incident_id: event for event in notifications.list_opening_events(connection)}.values()
        self._pending = [_to_pending_incident(event) for event in events]
        self.reopened_us = {event.incident_id: event.created_us for event in events if event.is_reopened}
        min_end_us = min([now_us, *(pending.opened_us for pending in self._pending)])
        self._silences, self._migration_silences = _load_silences(connection, min_end_us)
        self.reasons: dict[str, DispatchReason] = {}
        self.messages: list[Message] = []

    def dispatch_pending_incidents(self) -> None:
        """Pass the incidents that have not been sent through silencing and grouping."""
        groups = defaultdict(list)
        firing_messages = [message for _, message in self._notifications.values()] if self.reopened_us else []
        firing_ids = set().union(*map(_get_incident_ids, firing_messages))
        for pending in self._pending:
            if pending.incident_id in firing_ids:
                self.reasons[pending.incident_id] = DispatchReason.STILL_FIRING
                continue
            reason = apply_silences(pending, self._silences, self._now_us)
            if reason := reason or apply_migration_silences(pending, self._migration_silences, self._now_us):
                self.reasons[pending.incident_id] = reason
            else:
                groups[pending.kind].append(pending)
        for kind, group in groups.items():
            self._dispatch_group(kind, group)

    def update_firing_notifications(self) -> None:
        """Resolve or escalate notifications.

        This reads incidents and not `closed` events, because an incident that is deleted with its host has no event.
        """
        open_rows = notifications.list_open_incident_rows(self._connection) if self._notifications else {}
        for _, previous in list(self._notifications.values()):
            incident_ids = _get_incident_ids(previous)
            open_members = [open_rows[incident_id] for incident_id in incident_ids if incident_id in open_rows]
            if not open_members:
                self._add_message(
                    self._builder.build_resolved(previous, self._load_incidents(incident_ids), self._now_us)
                )
            elif previous["severity"] != "critical" and any(map(self._should_escalate, open_members)):
                self._add_message(
                    self._builder.build_update(previous, self._load_incidents(incident_ids), self._now_us)
                )

    def get_changed_notifications(self) -> dict[str, Notification]:
        """Return the notifications that have a new message, by id."""
        return {message["notification"]: self._notifications[message["notification"]] for message in self.messages}

    def _dispatch_group(self, kind: str, group: list[PendingIncident]) -> None:
        recent_messages = [
            message
            for created_us, message in self._notifications.values()
            if message["kind"] == kind and self._now_us - created_us <= GROUP_WINDOW_US
        ]
        recently_sent_hosts = {host for message in recent_messages for host in message["hosts"]}
        fleet_size = notifications.count_evaluated_hosts(self._connection, self._now_us - _FLEET_MEMBERSHIP_US)
        reasons = apply_grouping(group, recently_sent_hosts, fleet_size, self._group_wait_us, self._now_us)
        reasons_by_id = {pending.incident_id: reason for pending, reason in zip(group, reasons, strict=True)}
        self.reasons |= reasons_by_id
        if DispatchReason.SENT_FLEET_WIDE in reasons:
            self._send_fleet_wide(kind, group, recent_messages)
            return
        due_ids = [incident_id for incident_id, reason in reasons_by_id.items() if reason is DispatchReason.SENT_ALONE]
        for incident in self._load_incidents(due_ids):
            # Receivers ignore a message id that they have seen, so a reopened incident needs a new notification.
            reopened_us = self.reopened_us.get(incident.id)
            notification_id = incident.id if reopened_us is None else compute_stable_id(incident.id, reopened_us)
            self._add_message(self._builder.build_firing(notification_id, kind, [incident], self._now_us))

    def _send_fleet_wide(self, kind: str, group: list[PendingIncident], recent_messages: list[Message]) -> None:
        incident_ids = {pending.incident_id for pending in group}.union(*map(_get_incident_ids, recent_messages))
        incidents = self._load_incidents(incident_ids)
        if previous := next((message for message in recent_messages if message["fleet_wide"]), None):
            self._add_message(self._builder.build_update(previous, incidents, self._now_us))
        elif incidents:
            notification_id = compute_stable_id(WHOLE_FEED, group[0].incident_id, group[0].opened_us)
            self._add_message(self._builder.build_firing(notification_id, kind, incidents, self._now_us))

    def _should_escalate(self, incident: OpenIncidentRow) -> bool:
        if incident.severity != "critical":
            return False
        return not any(silence.covers(incident.host, self._now_us) for silence in self._silences)

    def _add_message(self, message: Message) -> None:
        self.messages.append(message)
        existing = self._notifications.get(message["notification"])
        created_us = existing.created_us if existing else self._now_us
        self._notifications[message["notification"]] = Notification(created_us, message)

    def _load_incidents(self, incident_ids: Iterable[str]) -> list[Incident]:
        return notifications.load_incidents(self._connection, incident_ids)


def _load_silences(connection: Connection, min_end_us: int) -> tuple[list[Silence], list[Silence]]:
    """Return the silences of users, and those of migrations, that end at or after `min_end_us`."""
    silences = list_silences(connection, min_end_us)
    migrations = list_recent_migrations(connection, silences[0].start_us - 1) if silences else []
    migration_silence_ids = {silence_id for migration in migrations for silence_id in migration.silence_ids.values()}
    return (
        [silence for silence in silences if silence.id not in migration_silence_ids],
        [silence for silence in silences if silence.id in migration_silence_ids],
    )


def _to_pending_incident(event: OpeningEvent) -> PendingIncident:
    return PendingIncident(
        event.incident_id, event.host, _get_kind(event), event.created_us, event.has_ended, event.is_dismissed
    )


def _get_kind(event: OpeningEvent) -> str:
    if event.is_not_evaluated:
        return NOT_EVALUATED
    return "anomaly" if not event.is_no_data else "no feed" if event.host == WHOLE_FEED else NO_DATA


def _get_incident_ids(message: Message) -> list[str]:
    return [incident["id"] for incident in message["incidents"]]
