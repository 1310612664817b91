import pytest
import torch
from hypothesis import HealthCheck, settings

from .old_torch import lacking

settings.register_profile(
    "apex",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("apex")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "huge: needs tens of gigabytes of GPU memory")
    config.addinivalue_line("markers", "graph: captures a CUDA graph")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # A broken import is the likeliest cause of any other failure, so it is reported first.
    items.sort(key=lambda item: item.path.name != "test_imports.py")
    for item in items:
        if item.get_closest_marker("huge") and config.pluginmanager.hasplugin("xdist"):
            # With --dist=loadgroup these take turns, instead of competing for memory.
            item.add_marker(pytest.mark.xdist_group("huge"))
        if item.get_closest_marker("gpu"):
            # Lets a reader of the JUnit report tell whether the GPU tests ran.
            item.user_properties.append(("gpu", "true"))
            if not torch.cuda.is_available():
                item.add_marker(pytest.mark.skip(reason="not run: no GPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if reason := lacking(error):
            pytest.skip(f"not run: {reason}")
        raise


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
