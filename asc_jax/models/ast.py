"""The Audio Spectrogram Transformer (Gong et al. 2021) and its log mel front end."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from asc_jax.complexity import front_end
from asc_jax.errors import require_range
from asc_jax.features import spectral
from asc_jax.models.transformer import (
    PRECISION,
    TransformerBlock,
    get_layer_names,
    make_layer_norm,
)

RATE_HZ = 16_000
WINDOW_SAMPLES = 400
HOP_SAMPLES = 160
CLASS_TOKEN_COUNT = 2  # DeiT's class and distillation tokens


def count_frames(sample_count: int) -> int:
    """Returns the number of complete frames in `sample_count` samples, and at least 1."""
    return max((sample_count - WINDOW_SAMPLES) // HOP_SAMPLES, 0) + 1


def count_samples(frame_count: int) -> int:
    """Returns the number of samples that `frame_count` frames span."""
    return WINDOW_SAMPLES + (frame_count - 1) * HOP_SAMPLES


class _PatchEmbedding(nn.Module):
    patch_size: int
    strides: tuple[int, int]
    position_shape: tuple[int, int, int]  # rows, columns and width

    @nn.compact
    def __call__(self, spectrogram: Array) -> Array:
        _, max_column_count, width = self.position_shape
        kernel_shape, initialiser = (self.patch_size,) * 2, nn.initializers.normal(0.02)
        projection = nn.Conv(
            width, kernel_shape, self.strides, "VALID", precision=PRECISION, name="projection"
        )
        patches = projection(spectrogram.T[..., None])
        column_count = patches.shape[1]
        start = max_column_count // 2 - column_count // 2
        positions = self.param("positions", initialiser, self.position_shape)
        patches += positions[:, start : start + column_count]
        class_tokens = self.param("class_tokens", initialiser, (CLASS_TOKEN_COUNT, width))
        class_positions = self.param("class_positions", initialiser, (CLASS_TOKEN_COUNT, width))
        return jnp.concatenate([class_tokens + class_positions, patches.reshape(-1, width)])


class Ast(nn.Module):
    """The Audio Spectrogram Transformer (Gong et al. 2021). The defaults are its AudioSet model's.

    A call maps one mono waveform at 16 kHz, `[samples]`, to a dict of outputs. As in
    `transformers`, its spectrogram is padded or truncated to `frame_count` frames. Use `jax.vmap`
    for a batch. The optional second argument, `length`, is the number of valid samples.

    - "embedding", "layer1", "layer2" and so on are `[tokens, width]`: two class tokens, and then
      the patches of each frequency row in order of time, from the lowest row up.
    - "pooled" is the mean of the class tokens after the final normalisation, `[width]`.
    - "logits" is the classifier's output, `[class_count]`.

    Attributes:
      layer_count: The number of transformer blocks.
      width: The embedding size.
      head_count: The number of attention heads.
      hidden_width: The width of each block's hidden feed-forward layer.
      class_count: The number of logits. With 0 there is no classifier, and no output "logits".
      band_count: The number of mel bands.
      frame_count: The number of input frames, from `patch_size` to `max_frame_count`.
      max_frame_count: The number of frames that the position embeddings cover. A shorter input
        takes the central ones, as in Gong et al.'s fine-tuning.
      patch_size: The number of bands and of frames in a patch.
      band_stride: The number of bands between rows of patches.
      frame_stride: The number of frames between columns of patches.
      norm_epsilon: The epsilon of every layer normalisation.
      log_mel_mean: The value that is subtracted from the log mel energies.
      log_mel_std: Half of the value by which they are then divided.
      remat: Whether the backward pass recomputes each block's activations, to save memory.
    """

    layer_count: int = 12
    width: int = 768
    head_count: int = 12
    hidden_width: int = 3072
    class_count: int = 527
    band_count: int = 128
    frame_count: int = 1024
    max_frame_count: int = 1024
    patch_size: int = 16
    band_stride: int = 10
    frame_stride: int = 10
    norm_epsilon: float = 1e-12
    log_mel_mean: float = -4.2677393
    log_mel_std: float = 4.5689974
    remat: bool = False

    @property
    def layer_names(self) -> tuple[str, ...]:
        """The outputs that have a vector per token, and their parameters, in order of depth."""
        return get_layer_names(self.layer_count)

    @property
    def row_count(self) -> int:
        """The number of patches along the frequency axis."""
        return (self.band_count - self.patch_size) // self.band_stride + 1

    @nn.nowrap
    def count_columns(self, frame_count: int) -> int:
        """Returns the number of patches along the time axis for `frame_count` frames."""
        return (frame_count - self.patch_size) // self.frame_stride + 1

    def __call__(self, wave: Array, length: Array | int | None = None) -> dict[str, Array]:
        return self.encode(self.compute_log_mel(wave, length))

    @nn.compact
    def encode(self, spectrogram: Array) -> dict[str, Array]:
        """Computes the outputs for a spectrogram, without padding it.

        Args:
          spectrogram: `[frames, band_count]`, with `patch_size` to `max_frame_count` frames.

        Returns:
          The outputs by name, as for a call.
        """
        limits = self.patch_size, self.max_frame_count
        require_range("The spectrogram's frame count", len(spectrogram), *limits)
        strides = self.band_stride, self.frame_stride
        position_shape = self.row_count, self.count_columns(self.max_frame_count), self.width
        x = _PatchEmbedding(self.patch_size, strides, position_shape, name="embedding")(spectrogram)
        outputs = {"embedding": x}
        block_type = nn.remat(TransformerBlock) if self.remat else TransformerBlock
        for name in self.layer_names[1:]:
            block = block_type(self.head_count, self.hidden_width, self.norm_epsilon, name=name)
            outputs[name] = x = block(x)
        x = make_layer_norm(self.norm_epsilon, "final_norm")(x[:CLASS_TOKEN_COUNT])
        outputs["pooled"] = x = x.mean(axis=0)
        if self.class_count:
            x = make_layer_norm(self.norm_epsilon, "logits_norm")(x)
            outputs["logits"] = nn.Dense(self.class_count, precision=PRECISION, name="logits")(x)
        return outputs

    @nn.nowrap
    @front_end()
    def compute_log_mel(
        self, wave: Array, length: Array | int | None = None, frame_count: int | None = None
    ) -> Array:
        """Computes Kaldi's filter bank with a Hann window, and normalises it. It has no parameters.

        Args:
          wave: A mono waveform at 16 kHz, `[samples]`, with full scale at 1.
          length: The number of samples before any padding. By default, all.
          frame_count: The number of frames to pad or truncate to. By default, the module's.

        Returns:
          The normalised log mel energies, `[frame_count, band_count]`.
        """
        frame_count = frame_count or self.frame_count
        sample_count = count_samples(frame_count)
        waveform = spectral.to_mono_waveform(wave)[:sample_count]
        length = len(waveform) if length is None else length
        waveform = jnp.where(jnp.arange(len(waveform)) < length, waveform, 0)
        waveform = jnp.pad(waveform, (0, sample_count - len(waveform)))
        window = np.hanning(WINDOW_SAMPLES)
        power = spectral.compute_precise_kaldi_power(waveform, window, hop=HOP_SAMPLES)
        log_mel = spectral.compute_log_energies(power, self.band_count, RATE_HZ)
        # The padding is 0 before the normalisation, as in AST's training.
        mask = mask_frames(np.arange(frame_count, dtype=np.int32), length)[:, None]
        return (jnp.where(mask, log_mel, 0) - self.log_mel_mean) / (2 * self.log_mel_std)


def mask_frames(frame_indices: np.ndarray, length: Array | int) -> Array:
    """Returns True for the frames that end within `length` samples, and always for the first."""
    end_indices = WINDOW_SAMPLES + HOP_SAMPLES * frame_indices
    return jnp.maximum(length, end_indices[0]) >= end_indices
