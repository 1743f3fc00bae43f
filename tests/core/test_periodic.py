import threading

import pytest

from oddhost.core.periodic import PeriodicTask

LONG_DELAY_SECONDS = 3600
TIMEOUT_SECONDS = 60


def run_to_completion(task):
    task.start()
    task.join(TIMEOUT_SECONDS)
    assert not task.is_alive()


def test_step_overrides_interval_and_can_stop_its_task():
    thread_names = []

    def step():
        thread_names.append(threading.current_thread().name)
        if len(thread_names) == 3:
            task.stop()
        return 0.0

    task = PeriodicTask("test", step, LONG_DELAY_SECONDS)
    run_to_completion(task)
    assert thread_names == ["oddhost-test"] * 3


def test_stop_interrupts_interval_and_calls_on_exit():
    has_run, events = threading.Event(), []
    task = PeriodicTask("test", has_run.set, LONG_DELAY_SECONDS, on_exit=lambda: events.append("exit"))
    task.start()
    assert has_run.wait(TIMEOUT_SECONDS)
    task.stop(TIMEOUT_SECONDS)
    assert (task.is_alive(), events) == (False, ["exit"])


def test_shared_event_stops_task_during_initial_delay():
    stop_event, has_run = threading.Event(), threading.Event()
    task = PeriodicTask("test", has_run.set, 0, initial_delay_seconds=LONG_DELAY_SECONDS, stop_event=stop_event)
    task.start()
    stop_event.set()
    task.join(TIMEOUT_SECONDS)
    assert (task.is_alive(), has_run.is_set()) == (False, False)


def test_stop_before_start_returns():
    task = PeriodicTask("test", pytest.fail, 0)
    task.stop()
    assert not task.is_alive()


def test_exception_is_logged_and_loop_continues(caplog):
    errors = [RuntimeError("second"), RuntimeError("first")]

    def step():
        if errors:
            raise errors.pop()
        task.stop()

    task = PeriodicTask("test", step, LONG_DELAY_SECONDS, error_message="Step failed", error_delay_seconds=0)
    run_to_completion(task)
    logged = [
        (record.message, str(record.exc_info[1])) for record in caplog.records if record.name.endswith("periodic")
    ]
    assert logged == [("Step failed", "first"), ("Step failed", "second")]


def test_exception_without_error_message_ends_thread(monkeypatch):
    events = []
    monkeypatch.setattr(threading, "excepthook", lambda failure: events.append(failure.exc_type))
    run_to_completion(PeriodicTask("test", lambda: 1 / 0, 0, on_exit=lambda: events.append("exit")))
    assert events == ["exit", ZeroDivisionError]
