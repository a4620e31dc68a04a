from . import (
    ast as ast,
    mlp as mlp,
    mobile as mobile,
    resnet as resnet,
    soundnet as soundnet,
    whisper as whisper,
    yamnet as yamnet,
)
from .ast import Ast as Ast
from .mlp import Mlp as Mlp
from .mobile import Mobile as Mobile
from .networks import register_network as register_network
from .resnet import ResNet as ResNet
from .soundnet import SoundNet as SoundNet
from .whisper import WhisperEncoder as WhisperEncoder
from .yamnet import Yamnet as Yamnet
