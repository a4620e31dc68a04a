from . import segments as segments
from .export import ExportResult as ExportResult
from .model import Model as Model, load_model as load_model
from .predictions import ClipPrediction as ClipPrediction, Prediction as Prediction
from .segments import Segment as Segment, smooth as smooth
