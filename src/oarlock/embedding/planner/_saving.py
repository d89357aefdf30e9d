"""Refuses a job whose state fits in memory, but not beside the copy that a save makes."""

from oarlock.cost import host
from oarlock.html.numbers import format_bytes


def check_save_fits(state_bytes: int, copy_bytes: int) -> None:
    """Checks that this process has the host memory to write a checkpoint.

    Args:
        state_bytes: The state that this process keeps in the host's memory, which is none if its
            devices are accelerators.
        copy_bytes: The host copy that it holds while a checkpoint is being written.

    Raises:
        ValueError: If the two together exceed the memory of the machine or its container.
    """
    available = host.memory_bytes(with_swap=True)
    if state_bytes + copy_bytes <= available:
        return
    use = "a copy of this process's part of the state"
    if state_bytes:
        use = f"{format_bytes(state_bytes)} of state, and a copy of {format_bytes(copy_bytes)}"
    raise ValueError(
        f"To save a checkpoint, this needs {format_bytes(state_bytes + copy_bytes)} of host memory "
        f"({use} that is held while it is written), but this machine or container has "
        f"{format_bytes(available)}. Use row-wise Adagrad, 16-bit tables or fewer rows; split the "
        "tables over more machines; get more memory; or train without a folder, which saves "
        "nothing."
    )
