from . import (
    augment as augment,
    balancing as balancing,
    criterion as criterion,
    duplication as duplication,
    loop as loop,
    schedule as schedule,
    step as step,
)
from .augment import (
    crop as crop,
    freq_mixstyle as freq_mixstyle,
    mask as mask,
    microphone_curves as microphone_curves,
    mixup as mixup,
    through_microphones as through_microphones,
)
from .balancing import (
    balancing_cost as balancing_cost,
    compute_balancing_penalty as compute_balancing_penalty,
    input_influence as input_influence,
)
from .criterion import register_loss as register_loss, register_penalty as register_penalty
from .duplication import (
    clip_copies as clip_copies,
    duplication_proportions as duplication_proportions,
)
from .loop import Steering as Steering, TrainingResult as TrainingResult, train as train
from .step import Batches as Batches, Objective as Objective, TrainState as TrainState
