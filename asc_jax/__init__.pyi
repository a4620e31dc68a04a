from . import (
    analysis as analysis,
    backbones as backbones,
    classifiers as classifiers,
    cli as cli,
    complexity as complexity,
    configs as configs,
    data as data,
    experiment as experiment,
    features as features,
    fusion as fusion,
    index as index,
    inference as inference,
    metrics as metrics,
    models as models,
    report as report,
    settings as settings,
    storage as storage,
    systems as systems,
    threads as threads,
    training as training,
)
from .backbones import pretrained as pretrained, register_backbone as register_backbone
from .data.audio.reading import load_audio as load_audio
from .data.loading import load_dataset as load_dataset
from .errors import UserError as UserError
from .experiment.estimator import Classifier as Classifier
from .inference.model import Model as Model, load_model as load_model
from .models.networks import register_network as register_network
from .settings import get_config as get_config, list_configs as list_configs
from .storage.labels import write_labels as write_labels
from .storage.runs import read_run as read_run
from .systems.contract import System as System
from .systems.registry import register_system as register_system
from .training.criterion import register_loss as register_loss, register_penalty as register_penalty

__version__: str
IMPORT_TIME_NS: int
