from .building import build_index as build_index
from .catalogue import Index as Index, Window as Window, load_index as load_index
from .encoder import embed_audio as embed_audio, tag_audio as tag_audio
from .label_table import write_windows as write_windows
from .search import search_index as search_index
from .selection import suggest_windows as suggest_windows
from .server import create_label_server as create_label_server
