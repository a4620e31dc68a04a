"""An index of unlabelled recordings, for tagging, search and active learning."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "building": ["build_index"],
        "catalogue": ["Index", "Window", "load_index"],
        "encoder": ["embed_audio", "tag_audio"],
        "label_table": ["write_windows"],
        "search": ["search_index"],
        "selection": ["suggest_windows"],
        "server": ["create_label_server"],
    },
)
