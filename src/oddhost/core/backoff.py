"""Delays between retries."""

import random


class ExponentialBackoff:
    """A retry delay that doubles with each consecutive failure.

    It reads no clock and never sleeps, so the caller chooses the unit and how to wait.

    Parameters
    ----------
    initial_delay : float
        Delay after the first failure.
    max_delay : float
        Upper bound of the delay. If it equals `initial_delay`, the delay is constant.
    jitter : float, default=0.0
        Largest fraction by which each delay is shortened at random, so that clients do not all retry at once.

    Attributes
    ----------
    delay : float
        The current delay, which is 0 before the first failure and after `reset`.
    """

    def __init__(self, initial_delay: float, max_delay: float, *, jitter: float = 0.0) -> None:
        self._initial_delay = initial_delay
        self._max_delay = max_delay
        self._jitter = jitter
        self._base_delay: float | None = None
        self.delay = 0.0

    @property
    def is_failing(self) -> bool:
        """Whether a failure has been recorded since the last reset."""
        return self._base_delay is not None

    def record_failure(self) -> float:
        """Increase the delay and return it."""
        uncapped_delay = self._initial_delay if self._base_delay is None else 2 * self._base_delay
        self._base_delay = min(uncapped_delay, self._max_delay)
        self.delay = self._base_delay * random.uniform(1 - self._jitter, 1)
        return self.delay

    def reset(self) -> None:
        """Return to no delay, after a success."""
        self._base_delay = None
        self.delay = 0.0
