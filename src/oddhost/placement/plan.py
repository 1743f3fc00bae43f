"""A migration plan and its JSON form, which is both command output and a stored format."""

from dataclasses import dataclass
from typing import Any, Literal, Self

PlanKind = Literal["evacuate", "relieve", "noisy"]


@dataclass(frozen=True)
class PlannedMove:
    """The migration of the VM `vm` from the host `source` to the host `destination`."""

    vm: str
    source: str
    destination: str
    reason: str


@dataclass(frozen=True)
class MigrationPlan:
    """The migrations that evacuate or relieve one host.

    Attributes
    ----------
    host : str
        The inventory name of the host.
    kind : {"evacuate", "relieve", "noisy"}
        A "noisy" plan has no moves: one VM causes the incident, or the workload changed without harm.
    reason : str
        Why the plan was created.
    moves : tuple of PlannedMove
        The migrations, in execution order.
    unplaced : dict of str to str
        The VMs that should move and cannot, each with the reason.
    fingerprint : str
        The fingerprint of the inventory that the plan is valid for.
    is_optimal : bool, default=True
        Whether it is proven that no plan achieves more, or as much with fewer moves.
    """

    host: str
    kind: PlanKind
    reason: str
    moves: tuple[PlannedMove, ...]
    unplaced: dict[str, str]
    fingerprint: str
    is_optimal: bool = True

    def to_json(self) -> dict[str, Any]:
        """Return the plan as a JSON object."""
        return {
            "host": self.host,
            "kind": self.kind,
            "reason": self.reason,
            "moves": [
                {"vm": move.vm, "from": move.source, "to": move.destination, "reason": move.reason}
                for move in self.moves
            ],
            "unplaced": list(self.unplaced),
            "why_unplaced": self.unplaced,
            "proven_best": self.is_optimal,
            "fingerprint": self.fingerprint,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        """Build a plan from the result of `to_json`."""
        return cls(
            host=data["host"],
            kind=data["kind"],
            reason=data["reason"],
            moves=tuple(PlannedMove(move["vm"], move["from"], move["to"], move["reason"]) for move in data["moves"]),
            unplaced={name: data["why_unplaced"][name] for name in data["unplaced"]},
            fingerprint=data["fingerprint"],
            is_optimal=data["proven_best"],
        )
