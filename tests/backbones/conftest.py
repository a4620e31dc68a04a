import pytest

from asc_jax.systems import end_to_end_training
from tests.backbones.tone_task import REDUCED_MIN_STEPS


@pytest.fixture(scope="module")
def reduced_step_counts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(end_to_end_training, "MIN_STEPS_PER_EPOCH", REDUCED_MIN_STEPS)
        yield
