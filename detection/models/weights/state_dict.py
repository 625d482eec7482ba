"""Reading the tensors of a library's model, without running anything in the file."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from detection.models.weights.first_bytes import diagnosis, is_onnx, is_safetensors, start_of
from detection.models.weights.torch_file import is_torch_file, read_model
from detection.utils.arrays import as_tensor
from detection.utils.errors import InputError


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Reads a safetensors file, or the model's tensors in a file from torch.save."""
    start = start_of(path)
    if is_torch_file(start):
        return {name: as_tensor(x) for name, x in read_model(path).tensors.items()}
    if is_onnx(path):
        raise InputError(f"{path} is an ONNX file, which holds its own network. Leave out --model.")
    if not is_safetensors(start):
        other = "is not a PyTorch or safetensors file. Give the model's saved state_dict()."
        raise InputError(f"{path} {diagnosis(start) or other}")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(
            f"{path} is a safetensors file that is cut short or damaged ({str(error)[:100]}). "
            "Download or copy it again."
        ) from None


def damaged_tensor(path: Path, tensor: str) -> InputError:
    return InputError(
        f"{path}: {tensor} holds values that are not finite. The file is damaged, or its "
        "training diverged: use an earlier or a fresh copy."
    )
