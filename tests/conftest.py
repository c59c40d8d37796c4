import gc
import os
import signal

import pytest
from support.tiers import is_slow

# Several workers share the cores, so an idle OpenMP thread must sleep and not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# A shell's background job ignores Ctrl-C, and the tests of interrupts would then wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--for-book",
        action="store_true",
        help="keep each lesson's run, so that `make book` need not repeat it",
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class LessonsApart(LoadFileScheduling):
        """The lessons share no fixture, and on one worker they would outlast all other files."""

        def _split_scope(self, nodeid):
            return nodeid if "::test_lesson_runs" in nodeid else super()._split_scope(nodeid)

    return LessonsApart(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """It imports torch. To search all that for garbage, then and later, would cost each worker seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker(pytest.mark.slow)
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu:
        import torch

        if not torch.cuda.is_available():
            for item in needing_gpu:
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="module")
def empty_folder(tmp_path_factory):
    """`compare` stops if its working folder changes, and the book's build changes the checkout."""
    with pytest.MonkeyPatch.context() as patches:
        patches.chdir(tmp_path_factory.mktemp("empty"))
        yield
