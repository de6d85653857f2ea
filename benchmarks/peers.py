"""The jobs of cirkit and POGO. They run in the peers' own environment, without squnitary."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import cirkit.symbolic.functional as operators
import torch
from cirkit.pipeline import PipelineContext
from cirkit.templates.data_modalities import image_data
from cirkit.templates.utils import Parameterization
from cirkit.utils.scope import Scope
from pogo import POGO
from pogo.base import VectorAdam

VERSIONS = {name: version(name) for name in ("libcirkit", "pogo-torch", "torch")}

GPU = torch.cuda.is_available()
torch.set_default_device("cuda" if GPU else "cpu")

Work = tuple[int, Callable[[], Any]]


def device_peak() -> int | None:
    return torch.cuda.max_memory_allocated() if GPU else None


def step(product: str, width: int) -> Work:
    """Tucker layers are kept unitary by POGO. CP layers are free, so each step squares them."""
    circuit = _circuit(product, width)
    context = _context()
    x = _images()
    amplitude = context.compile(circuit)
    weights = list(amplitude.parameters())
    if product == "kronecker":
        for weight in weights:
            _orthonormalize(weight)
        norm = None
        optimizer = POGO(weights, VectorAdam(), 0.01)
    else:
        norm = context.compile(operators.integrate(_square(circuit)))
        optimizer = torch.optim.Adam(weights, 0.01)

    def work() -> None:
        optimizer.zero_grad()
        loss = -2 * amplitude(x).real.mean() + (0 if norm is None else norm().real.sum())
        loss.backward()
        optimizer.step()

    return _count(weights), _waiting(work)


def log_prob(product: str, width: int) -> Work:
    """Z is left out: it can be computed once for all batches."""
    amplitude = _context().compile(_circuit(product, width))
    x = _images()
    return _count(amplitude.parameters()), _waiting(torch.no_grad()(lambda: amplitude(x).real))


def half_marginal(product: str, width: int) -> Work:
    circuit = _circuit(product, width)
    context = _context()
    x = _images()
    amplitude = context.compile(circuit)
    marginal = context.compile(operators.integrate(_square(circuit), Scope(range(392, 784))))
    return _count(amplitude.parameters()), _waiting(torch.no_grad()(lambda: marginal(x).real))


def update(product: str, width: int) -> Work:
    weights = list(_context().compile(_circuit(product, width)).parameters())
    for weight in weights:
        _orthonormalize(weight)
        weight.grad = torch.randn_like(weight)
    return _count(weights), _waiting(POGO(weights, VectorAdam(), 0.01).step)


def _circuit(product: str, width: int) -> Any:
    weights = Parameterization(dtype="complex", initialization="uniform")
    return image_data(
        (1, 28, 28),
        region_graph="quad-tree-2",
        input_layer="embedding",
        num_input_units=width,
        sum_product_layer={"kronecker": "tucker", "hadamard": "cp-t"}[product],
        num_sum_units=width,
        input_params={"weight": weights},
        sum_weight_param=weights,
    )


def _context() -> PipelineContext:
    return PipelineContext(backend="torch", semiring="complex-lse-sum", fold=True, optimize=True)


def _square(circuit: Any) -> Any:
    return operators.multiply(circuit, operators.conjugate(circuit))


def _images() -> torch.Tensor:
    torch.manual_seed(0)
    return torch.randint(256, (256, 784))


def _orthonormalize(weight: torch.Tensor) -> None:
    weight.data = torch.linalg.qr(torch.randn_like(weight).mT)[0].mT.contiguous()


def _waiting(work: Callable[[], Any]) -> Callable[[], Any]:
    return (lambda: (work(), torch.cuda.synchronize())) if GPU else work


def _count(weights: Any) -> int:
    return sum(weight.numel() for weight in weights)
