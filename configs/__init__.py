"""The built-in configs. Each `get_config()` returns a locked `ConfigDict`."""
