"""The sampling jobs under torch.compile. On the others, PyTorch is behind JAX."""

import math

import torch
from torch import Tensor

from benchmarks.timing import median_milliseconds
from benchmarks.workloads import Workload

LOG_2PI = math.log(2 * math.pi)


def measure(workload: Workload) -> dict[str, float]:
    function = {"sample": sample, "sample_mixture": sample_mixture}.get(workload.job)
    if function is None:
        return {}
    inputs = [torch.as_tensor(array, device="cuda") for array in workload.inputs()]
    compiled = torch.compile(function, dynamic=False)
    return {
        "torch.compile": median_milliseconds(lambda: (compiled(*inputs), torch.cuda.synchronize()))
    }


def sample(mean: Tensor, log_var: Tensor) -> tuple[Tensor, Tensor]:
    noise = torch.randn_like(mean)
    return mean + torch.exp(0.5 * log_var) * noise, -0.5 * (noise**2 + log_var + LOG_2PI).sum(-1)


def sample_mixture(mean: Tensor, log_var: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    rows = torch.arange(len(mean), device="cuda")
    chosen = (torch.rand(len(mean), 1, device="cuda") > logits.softmax(0).cumsum(0)[:-1]).sum(1)
    z, _ = sample(mean[rows, chosen], log_var[rows, chosen])
    each = -0.5 * ((z[:, None] - mean) ** 2 * torch.exp(-log_var) + log_var + LOG_2PI).sum(-1)
    return z, (each + logits.log_softmax(0)).logsumexp(-1)
