import pytest

from fulltilt.kernels import instructions, library
from fulltilt.nets import fused, matmul
from fulltilt.system import processor

RUNNABLE = instructions.runnable()
PATHS = RUNNABLE + ["portable"] * (RUNNABLE == ["avx2"])


@pytest.fixture(autouse=True)
def only_where_they_run():
    if not RUNNABLE:
        pytest.skip("this processor has no native kernels")


@pytest.fixture(scope="module", params=PATHS)
def path(request):
    """Each that this machine can run, with even the smallest work native, split and reduced."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processor, "cores", lambda: 3)
        for module, name in (
            (library, "_WORK_OF_A_THREAD"),
            (library, "_FEWEST_WEIGHTS"),
            (fused, "_FEWEST_ROWS"),
            (matmul, "_SMALLEST_BFLOAT16"),
            (matmul, "_SLIM"),
        ):
            patch.setattr(module, name, 1)
        yield request.param
