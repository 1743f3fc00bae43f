from oddhost.core.backoff import ExponentialBackoff


def test_backoff_doubles_up_to_maximum_and_resets():
    backoff = ExponentialBackoff(1, 5)
    assert (backoff.delay, backoff.is_failing) == (0, False)
    assert [backoff.record_failure() for _ in range(5)] == [1, 2, 4, 5, 5]
    assert (backoff.delay, backoff.is_failing) == (5, True)
    backoff.reset()
    assert (backoff.delay, backoff.is_failing) == (0, False)
    assert backoff.record_failure() == 1


def test_backoff_jitter_shortens_delays_without_accumulating():
    backoff = ExponentialBackoff(8, 8, jitter=0.5)
    delays = [backoff.record_failure() for _ in range(200)]
    assert 4 <= min(delays) < max(delays) <= 8
