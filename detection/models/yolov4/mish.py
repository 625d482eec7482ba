"""Mish from one exponential, for runtimes whose own Mish takes three slow functions."""

from torch import Tensor, nn

LARGEST_EXPONENT = 20.0  # beyond it Mish is the identity, and n would soon overflow


class WrittenOutMish(nn.Module):
    """Mish in FP32, using tanh(ln(1 + e)) = n / (n + 2) with e = exp(x) and n = e (e + 2)."""

    def forward(self, x: Tensor) -> Tensor:
        e = x.float().clamp(max=LARGEST_EXPONENT).exp()
        n = e * (e + 2)
        return (x * (n / (n + 2))).to(x.dtype)


def write_out_mish(network: nn.Module) -> None:
    _exchange(network, nn.Mish, WrittenOutMish)


def restore_mish(network: nn.Module) -> None:
    _exchange(network, WrittenOutMish, nn.Mish)


def _exchange(network: nn.Module, old: type[nn.Module], new: type[nn.Module]) -> None:
    for module in list(network.modules()):
        if isinstance(getattr(module, "activation", None), old):
            module.activation = new()
