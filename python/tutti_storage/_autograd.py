"""Torch's rules for in-place writes. Only a call that is given a tensor imports this."""

import torch

from ._errors import InPlaceError

_TAKES_A_LIST = torch.__version__ >= "2.5"


def refuse_if_recording(what: str) -> None:
    if torch.is_grad_enabled():
        raise InPlaceError(
            f"{what} requires grad, and autograd cannot record I/O; fill it under `torch.no_grad()`"
        )


def mark_changed(tensors: list[torch.Tensor]) -> None:
    if _TAKES_A_LIST:
        torch.autograd.graph.increment_version(tensors)
        return
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
