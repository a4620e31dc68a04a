"""Helpers that fit a system on features in memory."""

import jax

from asc_jax.storage.store import Store
from asc_jax.systems import Task
from asc_jax.systems.fitting import fit_and_refit


def make_task(directory, training_set, validation_set, refit=None, **options):
    class_count, store = int(training_set.labels.max()) + 1, Store(directory)
    key = jax.random.key(0)
    return Task(
        training_set, validation_set, class_count, key, store, store, refit=refit, **options
    )


class FitOutputs:
    """Runs `fit_and_refit`. Has the fields of its `Fitted`, and `validation_probabilities`."""

    def __init__(self, system, task):
        last_fit, self.validation_probabilities, _ = fit_and_refit(system, task)
        vars(self).update(last_fit._asdict())
