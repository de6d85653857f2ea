"""Settings for the whole suite. Tests that need complex128 ask for the `x64` fixture."""

import gc
import os
from pathlib import Path

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # which allows meshes
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")  # pytest's stacks are deep
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "false")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle threads would spin on a worker's core
gc.set_threshold(100_000)  # tracing makes many objects that live long

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402

from squnitary._compiler.native import library  # noqa: E402
from squnitary.experiments import cache  # noqa: E402

# Two thirds of a first run are XLA's compilations. A program is found again by its whole text.
PROGRAMS = Path(__file__).parents[1] / "build" / "programs"
MAPPINGS = Path("/proc/self/maps")
jax.config.update("jax_compilation_cache_dir", str(PROGRAMS))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    if PROGRAMS.is_dir() and not hasattr(config, "workerinput"):
        cache.prune(PROGRAMS, cache.MAX_COMPILED_BYTES)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send the tests that compile the same programs to one worker: by zoo model, or by folder."""
    for item in items:
        model = getattr(getattr(item, "callspec", None), "params", {}).get("model")
        folder = item.path.parent.name
        if isinstance(model, str):
            item.add_marker(pytest.mark.xdist_group(model.replace(" ", "_")))
        elif folder in ("training", "tables", "experiments", "networks"):
            item.add_marker(pytest.mark.xdist_group(folder))
    gc.freeze()  # all that was imported stays, so no collection need walk it again


@pytest.fixture(autouse=True, scope="module")
def _freeze_compiled_programs():
    """They stay in JAX's caches, and each full collection would walk all of them again."""
    yield
    # Each program is mapped into memory, and XLA aborts at Linux's limit of 65,530 mappings.
    if MAPPINGS.exists() and MAPPINGS.read_bytes().count(b"\n") > 25_000:
        gc.unfreeze()
        jax.clear_caches()
    gc.collect()
    gc.freeze()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def model(request):
    """The model that `zoo.each` names, with 64-bit mode on only if its dtype needs it."""
    import zoo

    named = zoo.get(request.param)
    with jax.enable_x64(zoo.is_double(named)):
        yield named


@pytest.fixture(autouse=True)
def _chosen_back_end(request):
    """Tests run the native kernels, and those marked `portable` the portable program."""
    is_marked = request.node.get_closest_marker("portable") is not None
    with library.chosen("portable" if is_marked else library.chosen.value):
        yield
