import pytest


@pytest.fixture
def one_torch_thread():
    """Spinning threads make tiny models crawl on a busy machine."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
