"""The list of kernel back ends, and which of them an `Embedding` uses."""

from oarlock._base.checks import check_choice
from oarlock.embedding.kernels.base import TableKernels
from oarlock.embedding.kernels.cpu import CpuKernels
from oarlock.embedding.kernels.cuda import CudaKernels
from oarlock.embedding.kernels.xla import XlaKernels
from oarlock.optim import Optimizer

#: It runs whatever no other back end can.
FALLBACK: TableKernels = XlaKernels()
#: Every back end, the most preferred first.
BACKENDS: list[TableKernels] = [CpuKernels(), CudaKernels(), FALLBACK]


def select(choice: str) -> tuple[TableKernels, ...]:
    """Returns the back ends that `Embedding(kernels=choice)` uses, the most preferred first.

    Raises:
        ValueError: If `choice` is neither "auto" nor the name of a back end that is available.
    """
    by_name = {backend.name: backend for backend in BACKENDS}
    check_choice("kernels", choice, ("auto", *by_name))
    if choice == "auto":
        defaults = [backend for backend in BACKENDS if backend.is_default]
        return tuple(backend for backend in defaults if backend.availability().is_available)
    is_available, detail = by_name[choice].availability()
    if not is_available:
        raise ValueError(f'kernels="{choice}" is unavailable: {detail}.')
    return (by_name[choice],)


def describe(platform: str) -> tuple[str, str]:
    """Says which kernels run by default on a platform, such as "cpu" or "gpu".

    Returns:
        The back end's name, and a phrase that says what it is or why no better one runs.
    """
    reason = f"Oarlock has no others for a {platform.upper()}"
    for backend in BACKENDS:
        if backend.platform != platform:
            continue
        is_available, reason = backend.availability()
        if is_available and backend.is_default:
            return backend.name, reason
        if is_available:
            reason = f'kernels="{backend.name}", {reason}, is available but is not yet the default'
    return FALLBACK.name, reason


def has_native_update(platform: str, optimizer: Optimizer) -> bool:
    """Whether a platform's default back end, where it is installed, can run an optimizer."""
    return any(
        backend.platform == platform
        and backend.is_default
        and backend.supports_optimizer(optimizer)
        for backend in BACKENDS
    )
