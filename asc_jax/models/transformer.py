"""The pre-normalisation transformer block of Whisper's encoder and of AST."""

import flax.linen as nn
from jax import Array, lax

PRECISION = lax.Precision.HIGHEST


class TransformerBlock(nn.Module):
    """Maps `[tokens, width]` to the same shape. No token attends to one whose `mask` is False."""

    head_count: int
    hidden_width: int
    norm_epsilon: float

    @nn.compact
    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        attention = nn.MultiHeadDotProductAttention(
            self.head_count, precision=PRECISION, name="attention"
        )
        y = make_layer_norm(self.norm_epsilon, "attention_norm")(x)
        x += attention(y, mask=None if mask is None else mask[None, None])
        y = make_layer_norm(self.norm_epsilon, "mlp_norm")(x)
        y = apply_gelu(nn.Dense(self.hidden_width, precision=PRECISION, name="expand")(y))
        return x + nn.Dense(x.shape[-1], precision=PRECISION, name="contract")(y)


def get_layer_names(layer_count: int) -> tuple[str, ...]:
    return ("embedding", *(f"layer{number}" for number in range(1, layer_count + 1)))


def make_layer_norm(epsilon: float, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=epsilon, use_fast_variance=False, name=name)


def apply_gelu(x: Array) -> Array:
    # `jax.nn.gelu` uses erfc, which is several times slower than erf.
    return x * (0.5 + 0.5 * lax.erf(x * 0.5**0.5))
