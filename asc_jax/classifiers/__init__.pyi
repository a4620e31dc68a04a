from . import (
    batching as batching,
    calibration as calibration,
    dlsi as dlsi,
    lasso as lasso,
    normalise as normalise,
    nystroem as nystroem,
    ridge as ridge,
    sparse as sparse,
    svm as svm,
)
from .batching import score_layers as score_layers
from .calibration import probabilities as probabilities
from .dlsi import learn as learn, without_shared as without_shared
from .lasso import sparse_codes as sparse_codes
from .normalise import fit_origin as fit_origin
from .sparse import residuals as residuals
from .svm import worst_margins as worst_margins
