"""`Mobile` in idiomatic PyTorch, with direct convolutions, initialised from Flax variables."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.harness import get_torch_device

DEVICE = get_torch_device()


def _make_convolution(kernel: np.ndarray, **options: Any) -> nn.Conv2d:
    """Builds a layer from a `[frames, bands, inputs, outputs]` kernel."""
    layer = nn.Conv2d(*kernel.shape[2:], kernel.shape[:2], bias=False, **options)
    layer.weight.data = torch.tensor(kernel).permute(3, 2, 0, 1).contiguous()
    return layer


class _CrossConvolution(nn.Module):
    """A 3 by 3 convolution without corners, as two 1-D kernels or as one zero-filled 2-D kernel."""

    def __init__(self, kernel: np.ndarray, is_square: bool) -> None:
        super().__init__()
        centre, previous_frame, next_frame, lower_band, upper_band = np.split(kernel, 5)
        if is_square:
            zero = np.zeros_like(centre)
            rows = [
                [zero, previous_frame, zero],
                [lower_band, centre, upper_band],
                [zero, next_frame, zero],
            ]
            branches = [_make_convolution(np.array(rows), padding=1)]
        else:
            time_branch = _make_convolution(
                np.array([[previous_frame], [centre], [next_frame]]), padding=(1, 0)
            )
            band_branch = _make_convolution(
                np.array([[lower_band, upper_band]]), padding=(0, 1), dilation=(1, 2)
            )
            branches = [time_branch, band_branch]
        self.branches = nn.ModuleList(branches)

    def forward(self, x: Tensor) -> Tensor:
        output, *other_outputs = (branch(x) for branch in self.branches)
        return sum(other_outputs, output)


class TorchMobile(nn.Module):
    def __init__(self, variables: Any, *, is_square: bool, channels_last: bool) -> None:
        super().__init__()
        params, self.layers = variables["params"], nn.ModuleDict()
        names = [name for name in params if name.startswith(("join", "cross"))]
        self.names = sorted(
            (name for name in names if "norm" not in name), key=lambda name: name.split("_")[1:]
        )
        for name in self.names:
            kernel = params[name]["kernel"]
            size, map_count = (2, 4) if name == "join_0" else (1, 2), kernel.shape[1]
            layer = (
                _CrossConvolution(kernel, is_square)
                if name.startswith("cross")
                else _make_convolution(kernel.reshape(*size, -1, map_count), stride=size)
            )
            self.layers[name] = nn.Sequential(
                layer, nn.BatchNorm2d(map_count), nn.ReLU(inplace=True)
            )
        kernel = params["output"]["kernel"]
        self.norm, self.output = nn.BatchNorm1d(len(kernel), affine=False), nn.Linear(*kernel.shape)
        self.output.weight.data = torch.tensor(kernel.T)
        self.output.bias.data = torch.zeros(kernel.shape[1])
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.to(DEVICE, memory_format=self.layout)

    def forward(self, log_mel: Tensor) -> Tensor:
        x = torch.stack([log_mel / 2, log_mel - log_mel.mean(1, keepdim=True)], 1)
        x = x.contiguous(memory_format=self.layout)
        for name in self.names:
            if name.startswith("join") and name != "join_0":
                x = functional.avg_pool2d(x, (2, 1), divisor_override=1)
            x = x + self.layers[name](x) if name.startswith("cross") else self.layers[name](x)
        variance, mean = torch.var_mean(x, 2, correction=0)
        statistics = torch.cat([mean, (variance + 1e-4).sqrt()], 1)
        features = functional.adaptive_avg_pool1d(statistics, 4).transpose(1, 2).flatten(1)
        return self.output(functional.dropout(self.norm(features), 0.2, self.training))

    @torch.inference_mode()
    def compute_logits_and_macs(self, log_mel: np.ndarray) -> tuple[np.ndarray, int]:
        """Counts the MACs with forward hooks, as DCASE's baseline does."""
        mac_counts = []

        def count_layer_macs(layer: Any, inputs: Any, output: Tensor) -> None:
            mac_counts.append(output.numel() * layer.weight[0].numel())

        layers = (module for module in self.modules() if isinstance(module, nn.Conv2d | nn.Linear))
        hooks = [module.register_forward_hook(count_layer_macs) for module in layers]
        logits = self.eval()(torch.tensor(log_mel, device=DEVICE)).cpu().numpy()
        for hook in hooks:
            hook.remove()
        return logits, sum(mac_counts)


class Trainer:
    def __init__(
        self, network: TorchMobile, log_mel: np.ndarray, labels: np.ndarray, is_compiled: bool
    ) -> None:
        self.forward = torch.compile(network.train()) if is_compiled else network.train()
        self.optimiser = torch.optim.AdamW(network.parameters(), 1e-3, fused=True)
        self.batch = torch.tensor(log_mel, device=DEVICE)
        self.labels = torch.tensor(labels, device=DEVICE).long()

    def run_steps(self, step_count: int) -> float:
        # JAX trains at an accelerator's default precision, which on a GPU is TensorFloat-32.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        for _ in range(step_count):
            loss = functional.cross_entropy(self.forward(self.batch), self.labels)
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
        return loss.item()
