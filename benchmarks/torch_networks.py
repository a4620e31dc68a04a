"""The networks of Jung et al. (2017) in idiomatic PyTorch, initialised from Flax variables."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from asc_jax.models.mlp import Mlp
from asc_jax.models.resnet import ResNet
from asc_jax.schema import BalancingOptions
from benchmarks.harness import get_torch_device

DEVICE = get_torch_device()
MEL_WIDTH, BATCH_SIZE = 450, 256


def to_device(rows: np.ndarray, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    return torch.tensor(rows, device=DEVICE), torch.tensor(labels, device=DEVICE).long()


class Network(nn.Module):
    def __init__(self, flax_module: Mlp | ResNet, params: Any, batch_stats: Any) -> None:
        super().__init__()
        self.flax_module, self.layers = flax_module, nn.ModuleDict()
        for name, arrays in params.items():
            if "kernel" in arrays:
                layer = nn.Linear(*arrays["kernel"].shape, bias="bias" in arrays)
                values = {"weight": arrays["kernel"].T} | {
                    key: arrays[key] for key in arrays if key == "bias"
                }
            else:
                layer = nn.BatchNorm1d(len(arrays["scale"]))
                values = {"weight": arrays["scale"], "bias": arrays["bias"]}
                statistics = (batch_stats or {}).get(name, {})
                values |= {f"running_{key}": value for key, value in statistics.items()}
            layer.load_state_dict(
                {key: torch.tensor(value) for key, value in values.items()}, strict=False
            )
            self.layers[name] = layer

    def forward(self, x: Tensor) -> Tensor:
        layers = self.layers
        if isinstance(self.flax_module, Mlp):
            for index in range(self.flax_module.layers):
                x = layers[f"norm_{index}"](layers[f"hidden_{index}" if index else "first"](x))
                x = functional.dropout(x.relu_(), 0.5 if index else 0.2, self.training)
            return layers["output"](x)
        x = activations = layers["first_norm"](layers["first"](x)).relu_()
        for index in range(self.flax_module.blocks):
            y = layers[f"inner_norm_{index}"](layers[f"inner_{index}"](activations)).relu_()
            x = x + layers[f"outer_{index}"](y)
            activations = layers[f"sum_norm_{index}"](x).relu_()
        return layers["output"](layers["last_norm"](layers["last"](activations)).relu_())


class Trainer:
    def __init__(
        self,
        flax_module: Mlp | ResNet,
        params: Any,
        learning_rate: float,
        is_compiled: bool,
        batch_stats: Any = None,
    ) -> None:
        self.network = Network(flax_module, params, batch_stats).to(DEVICE)
        self.forward = torch.compile(self.network) if is_compiled else self.network
        self.initial_scale = self.network.layers["first"].weight.abs().mean().item()
        self.optimiser = torch.optim.SGD(
            self.network.parameters(),
            learning_rate,
            0.9,
            weight_decay=1e-4,
            nesterov=True,
            fused=True,
        )

    def run_steps(
        self,
        rows: Tensor,
        labels: Tensor,
        step_count: int,
        *,
        balancing: BalancingOptions | None = None,
        noise_stds: tuple[float, float] | None = None,
    ) -> float:
        """Trains on shuffled rows. `balancing` enables the balancing cost."""
        self.network.train()
        # JAX trains at an accelerator's default precision, which on a GPU is TensorFloat-32.
        torch.backends.cuda.matmul.allow_tf32 = True
        order = torch.randperm(len(rows), device=DEVICE).repeat(
            1 + step_count * BATCH_SIZE // len(rows)
        )
        for indices in order[: step_count * BATCH_SIZE].split(BATCH_SIZE):
            batch = rows[indices]
            if noise_stds:
                frame_noise = torch.randn_like(batch[:, :10]).repeat(1, 45)
                batch[:, :MEL_WIDTH] += noise_stds[0] * frame_noise
                batch[:, MEL_WIDTH:] += noise_stds[1] * torch.randn_like(batch[:, MEL_WIDTH:])
            loss = functional.cross_entropy(self.forward(batch), labels[indices])
            if balancing:
                influence = self.network.layers["first"].weight.abs().mean(dim=0)
                loss = loss + balancing.alpha * influence.var(correction=0)
                scale_decrease = (self.initial_scale - influence.mean()).relu()
                loss = loss + balancing.beta * scale_decrease
            self.optimiser.zero_grad()
            loss.backward()
            self.optimiser.step()
        return loss.item()

    @torch.inference_mode()
    def compute_logits(self, rows: np.ndarray) -> np.ndarray:
        self.network.eval()
        torch.backends.cuda.matmul.allow_tf32 = False
        batches = torch.tensor(rows, device=DEVICE).split(1024)
        return torch.cat([self.network(batch) for batch in batches]).cpu().numpy()
