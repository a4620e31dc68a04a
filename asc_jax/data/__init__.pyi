from . import audio as audio, loading as loading
from .audio import read_start_time as read_start_time
from .audio.metering import Meter as Meter
from .audio.reading import load_audio as load_audio, read_blocks as read_blocks
from .loading import DatasetClip as DatasetClip, load_dataset as load_dataset
