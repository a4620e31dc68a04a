from . import (
    bass as bass,
    context as context,
    gmm as gmm,
    ivector as ivector,
    lda as lda,
    level as level,
    microphones as microphones,
    pooling as pooling,
    spectral as spectral,
    texture as texture,
)
from .bass import hum as hum, pictures as pictures
from .context import splice as splice
from .gmm import (
    Gmm as Gmm,
    Statistics as Statistics,
    initial_gmm as initial_gmm,
    log_likelihood as log_likelihood,
    statistics as statistics,
    train_gmm as train_gmm,
    update as update,
)
from .ivector import (
    ClipStatistics as ClipStatistics,
    Extractor as Extractor,
    clip_statistics as clip_statistics,
    extract as extract,
    extractor as extractor,
    initial_matrix as initial_matrix,
    normalise as normalise,
    train_matrix as train_matrix,
)
from .lda import Lda as Lda, fit_lda as fit_lda, project as project
from .level import levelled as levelled, levelled_frames as levelled_frames
from .microphones import (
    Microphone as Microphone,
    generate as generate,
    impulse_response as impulse_response,
    record as record,
)
from .pooling import Summary as Summary, pool as pool, summarise as summarise
from .spectral import add_deltas as add_deltas, log_mel as log_mel, mfcc as mfcc
from .texture import band_power as band_power
