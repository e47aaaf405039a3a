"""The sampling jobs under torch.compile. On the others, PyTorch is behind JAX."""

import math

import torch
from torch import Tensor

from benchmarks.timing import median_milliseconds
from benchmarks.workloads import Workload

LOG_2PI = math.log(2 * math.pi)


def measure(workload: Workload) -> dict[str, float]:
    found = {
        "sample": (sample, 2),
        "sample_mixture": (sample_mixture, 3),
        "sample_gradient": (sample, 2),
        "sample_mixture_gradient": (sample_with_choice, 3),
    }.get(workload.job)
    if found is None:
        return {}
    function, n_parameters = found
    inputs = [torch.as_tensor(array, device="cuda") for array in workload.inputs()]
    parameters, upstream = inputs[:n_parameters], inputs[n_parameters:]
    for parameter in parameters:
        parameter.requires_grad_(bool(upstream))
    compiled = torch.compile(function, dynamic=False)

    def call() -> None:
        drawn = compiled(*parameters)
        if upstream:
            torch.autograd.grad(drawn, parameters, upstream)
        torch.cuda.synchronize()

    return {"torch.compile": median_milliseconds(call)}


def sample(mean: Tensor, log_var: Tensor) -> tuple[Tensor, Tensor]:
    noise = torch.randn_like(mean)
    return mean + torch.exp(0.5 * log_var) * noise, -0.5 * (noise**2 + log_var + LOG_2PI).sum(-1)


def sample_mixture(mean: Tensor, log_var: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    return sample_with_choice(mean, log_var, logits)[:2]


def sample_with_choice(mean: Tensor, log_var: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
    """The score function is the gradient of the third result, times the loss."""
    rows = torch.arange(len(mean), device="cuda")
    chosen = (torch.rand(len(mean), 1, device="cuda") > logits.softmax(0).cumsum(0)[:-1]).sum(1)
    z, _ = sample(mean[rows, chosen], log_var[rows, chosen])
    each = -0.5 * ((z[:, None] - mean) ** 2 * torch.exp(-log_var) + log_var + LOG_2PI).sum(-1)
    # A mask's gradient is a sum, where that of indexing would scatter all rows to a few places.
    log_weights, mask = (
        logits.log_softmax(0),
        chosen[:, None] == torch.arange(len(logits), device="cuda"),
    )
    return z, (each + log_weights).logsumexp(-1), (mask * log_weights).sum(-1)
