import pytest
import torch

from tests.shapes import save_shape


@pytest.fixture(autouse=True)
def _on_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A Qwen2.5-VL with heads as wide as the real one's, as flash attention needs."""
    return save_shape("small", tmp_path_factory.mktemp("small"), weights=True)
