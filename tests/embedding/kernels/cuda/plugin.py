"""A pytest plugin that says which tests run on the CUDA kernels, emulated or on a card."""

from pathlib import Path

import pytest

from oarlock.embedding.kernels.cuda import CudaKernels

#: Beside this folder's tests, these run on the emulator without `--wide`.
ALWAYS_EMULATED = {
    "test_every_optimizer",
    "test_wild_rows_read_and_write_nothing",
    "test_quantization_rounds_each_row_and_passes_gradients_through",
    "test_non_lazy_adam_moves_a_table_that_the_batch_leaves_out",
    "test_no_id_is_dropped_when_all_have_one_owner",
}


def pytest_addoption(parser):
    parser.addoption(
        "--auto-takes-cuda",
        action="store_true",
        help='Let kernels="auto" take the CUDA kernels on a GPU, so that the trainer runs on them.',
    )


def pytest_configure(config):
    if config.getoption("auto_takes_cuda"):
        CudaKernels.is_default = True


# It goes first, because other plugins read the markers that it adds.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        case = params.get("_oarlock_case")
        if case is None:
            continue
        if case.backend.name == "gpu":
            # XLA's GPU compiler does not support LLVM's lower levels, at which most tests compile.
            item.add_marker(pytest.mark.optimised, append=False)
        elif str(params.get("kernels")).startswith("cuda"):
            is_own = item.path.parent == Path(__file__).parent
            if not is_own and item.originalname not in ALWAYS_EMULATED:
                item.add_marker(pytest.mark.wide)
