from . import sizes as sizes
from .conditioning import Conditioning as Conditioning
from .contract import (
    Capability as Capability,
    Examples as Examples,
    Fitted as Fitted,
    System as System,
    Task as Task,
    Taught as Taught,
    WarmStart as WarmStart,
)
from .registry import build_system as build_system, register_system as register_system
from .sizes import choose as choose
