"""What `--kernels` selects."""

from importlib.util import find_spec

import torch

from herder.core.errors import SetupError
from herder.worker.kernels.reference import Kernels


def choose_kernels(name: str, device: torch.device) -> Kernels:
    if name == "torch":
        return Kernels()
    if find_spec("triton") is None:
        raise SetupError("--kernels triton needs Triton, which PyTorch's GPU builds for Linux bring along")
    from triton import knobs

    if device.type == "cpu" and not knobs.runtime.interpret:
        raise SetupError("--kernels triton needs a GPU; TRITON_INTERPRET=1 runs them on a CPU, slowly")
    from herder.worker.kernels.launching import TritonKernels

    return TritonKernels()
