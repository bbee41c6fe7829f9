"""These tests run the Triton kernels: on a GPU, or at smaller sizes under TRITON_INTERPRET=1."""

import pytest
import torch
import triton

from sameseed.kernels.gpu import TritonKernels

ON_GPU = not triton.knobs.runtime.interpret


def pytest_collection_modifyitems(items):
    for item in items:  # the interpreter's NumPy warns of every masked-off inf and NaN
        item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter"))
        item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning:sameseed.kernels.gpu.interpreter"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A skip is a failure: a card is seldom at hand, and a green run on one must mean that all was tried."""
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def kernels():
    if ON_GPU and not torch.cuda.is_available():
        pytest.exit(
            "These tests need a GPU, and torch finds none. TRITON_INTERPRET=1 runs them on the CPU.", 2
        )
    return TritonKernels("cuda" if ON_GPU else "cpu")
