"""The training loop's checkpoints and dispatch, on a model with a constant gradient."""

import errno
import json
import signal
import threading
from types import SimpleNamespace

import numpy as np
import optax
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asc_jax import devices
from asc_jax.storage import store
from asc_jax.storage.store import Store
from asc_jax.storage.workdirs import MetricWriter
from asc_jax.training import loop, step

# Each step adds 1 to every weight.
COUNTING_OBJECTIVE = step.Objective(
    lambda variables, batch, key: (-variables["params"].sum(), {}), optax.sgd(1.0)
)


class CallbackController(loop.Steering):
    """Calls `on_step` with the epoch number, from 1, before each step."""

    members = ("model",)

    def __init__(self, on_step=lambda epoch: None, step_count=1):
        self.on_step, self.step_count = on_step, step_count

    def batches(self, memory, epoch):
        for _ in range(self.step_count):
            self.on_step(epoch + 1)
            yield step.Batches((np.zeros(devices.get_mesh().size), None))


def run_training(directory, controller, epoch_count=10, **options):
    variables = {"params": np.zeros(1024, np.float32)}
    options |= {"epochs": epoch_count, "checkpoints": Store(directory)}
    return loop.train(COUNTING_OBJECTIVE, variables, controller, **options)


@pytest.fixture
def saved_checkpoints(monkeypatch):
    """The epoch number and the weights' value in each checkpoint."""
    checkpoints, put_entry = [], Store.put

    def record_checkpoint(checkpoint_store, name, key, tree):
        checkpoints.append((int(tree["epochs"]), *set(tree["0"].tolist())))
        put_entry(checkpoint_store, name, key, tree)

    monkeypatch.setattr(Store, "put", record_checkpoint)
    return checkpoints


def test_train_saves_the_first_epoch_the_last_and_one_per_minute(
    tmp_path, monkeypatch, saved_checkpoints
):
    started_epochs = []
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=lambda: 16 * len(started_epochs)))
    run_training(tmp_path, CallbackController(started_epochs.append))
    assert saved_checkpoints == [(1, 1), (5, 5), (9, 9), (10, 10)]
    assert run_training(tmp_path, CallbackController(pytest.fail)).variables["params"][0] == 10


def test_train_saves_the_epoch_of_an_early_stop(tmp_path, saved_checkpoints):
    class EarlyStoppingController(CallbackController):
        first_memory = 0

        def review(self, memory, variables, epoch):
            return memory + 1, {}

        def is_finished(self, memory):
            return memory == 3

    run_training(tmp_path, EarlyStoppingController())
    assert saved_checkpoints == [(1, 1), (3, 3)]


def test_checkpoint_write_is_asynchronous_and_saves_a_snapshot(
    tmp_path, monkeypatch, saved_checkpoints
):
    ninth_epoch_event, put_entry = threading.Event(), Store.put

    def put_after_event(*arguments):
        assert ninth_epoch_event.wait(60)
        put_entry(*arguments)

    monkeypatch.setattr(Store, "put", put_after_event)
    run_training(tmp_path, CallbackController(lambda epoch: epoch == 9 and ninth_epoch_event.set()))
    assert saved_checkpoints == [(1, 1), (10, 10)]


@pytest.mark.parametrize("failing_epoch", [1, 4, 10])
def test_write_error_stops_training_by_the_next_checkpoint(tmp_path, monkeypatch, failing_epoch):
    def put_with_error(checkpoint_store, name, key, tree):
        if tree["epochs"] == failing_epoch:
            raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(Store, "put", put_with_error)
    monkeypatch.setattr(store, "CHECKPOINT_INTERVAL_S", 0)
    started_epochs = []
    with pytest.raises(OSError, match="No space"):
        run_training(tmp_path, CallbackController(started_epochs.append))
    assert started_epochs[-1] == min(failing_epoch + 1, 10)


def test_epochs_repeated_after_sigint_are_logged_once(tmp_path):
    def train_with_logging(on_step):
        with MetricWriter(tmp_path, 1) as writer:
            return run_training(
                tmp_path / "checkpoints",
                CallbackController(on_step),
                log=lambda row: writer(row | {"phase": "a"}),
            )

    initial_threads, started_epochs = set(threading.enumerate()), []
    with pytest.raises(KeyboardInterrupt):
        # Calls the handler directly, because a background job ignores SIGINT.
        train_with_logging(
            lambda epoch: epoch == 6 and signal.default_int_handler(signal.SIGINT, None)
        )
    # Only non-daemon threads keep a process alive. tensorboardX's daemon thread exits later.
    assert {thread for thread in threading.enumerate() if not thread.daemon} <= initial_threads
    (event_path,) = tmp_path.glob("tensorboard/fold-1/*")
    # An event file's name has a timestamp in seconds, which could collide with the next run's.
    event_path.rename(event_path.with_name("events.out.tfevents.0"))
    history = train_with_logging(started_epochs.append).history
    assert started_epochs == list(range(2, 11))
    expected_losses = [(epoch + 1, -1024.0 * epoch) for epoch in range(10)]
    logged_rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    for rows in (history, logged_rows):
        assert [(row["epoch"], row["loss"]) for row in rows] == expected_losses
    events = EventAccumulator(str(event_path.parent)).Reload().Scalars("loss/a/model")
    assert [(event.step, event.value) for event in events] == expected_losses


def test_train_dispatches_a_bounded_number_of_steps_before_fetching_the_loss(tmp_path, monkeypatch):
    fetch_arrays, dispatched_steps, counts_at_fetch = devices.fetch_arrays, [], []

    def record_fetch(tree):
        counts_at_fetch.append(len(dispatched_steps))
        return fetch_arrays(tree)

    monkeypatch.setattr(devices, "fetch_arrays", record_fetch)
    controller = CallbackController(dispatched_steps.append, step_count=9)
    (row,) = run_training(tmp_path, controller, epoch_count=1).history
    assert counts_at_fetch[:9] == [5, 6, 7, 8, 9, 9, 9, 9, 9]
    assert row["loss"] == -1024 * np.mean(range(9))
