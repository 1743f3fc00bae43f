"""The search for earlier incidents whose metrics deviated in the same way as those of a given incident."""

from oddhost.core.incident import Incident
from oddhost.engine.feedback.naming import compute_similarity
from oddhost.engine.incidents.record import IncidentRecord
from oddhost.engine.parameters import MIN_SIMILARITY
from oddhost.server.store.database import Connection
from oddhost.server.store.incident_queries import IncidentFilter, list_incidents
from oddhost.server.store.incidents import get_incident_record

_MAX_CANDIDATES_PER_QUERY = 300
_MAX_COMPARISONS = 20
_MAX_RESULTS = 5


def find_similar_incidents(
    connection: Connection, incident: Incident, record: IncidentRecord
) -> list[tuple[Incident, float]]:
    """Return earlier incidents with their cosine similarity: those with a verdict first, then the most similar.

    Loading an incident's record is expensive, so only the candidates that share the most metrics are compared.
    """
    matches = [
        (candidate, similarity)
        for candidate in _select_candidates(connection, incident, record.start_us)
        if (candidate_record := get_incident_record(connection, candidate.id))
        and (similarity := compute_similarity(record.sample, candidate_record.sample)) >= MIN_SIMILARITY
    ]
    matches.sort(key=lambda match: (match[0].anomalous is None, -match[1]))
    return matches[:_MAX_RESULTS]


def _select_candidates(connection: Connection, incident: Incident, start_us: int) -> list[Incident]:
    """Rank the latest earlier incidents of the fleet, with a verdict and of the same host, by Jaccard index."""
    filters = (
        IncidentFilter(until_us=start_us - 1),
        IncidentFilter(until_us=start_us - 1, verdict="labelled"),
        IncidentFilter(until_us=start_us - 1, hosts=[incident.host]),
    )
    candidates = {
        candidate.id: candidate
        for incident_filter in filters
        for candidate in list_incidents(connection, incident_filter, limit=_MAX_CANDIDATES_PER_QUERY)
    }
    metric_names = {attribution.name for attribution in incident.metrics}

    def compute_priority(candidate: Incident) -> tuple[float, bool]:
        candidate_names = {attribution.name for attribution in candidate.metrics}
        jaccard_index = len(metric_names & candidate_names) / max(len(metric_names | candidate_names), 1)
        return jaccard_index, candidate.anomalous is not None

    return sorted(candidates.values(), key=compute_priority, reverse=True)[:_MAX_COMPARISONS]
