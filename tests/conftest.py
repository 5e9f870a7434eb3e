import dataclasses
import gc
import importlib.util
import os

import pytest
import torch

# Triton reads this when a kernel is defined, so it has to be set before any is imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Workers that each take every core only slow one another down.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def pytest_collection_finish():
    # Every collection of garbage would otherwise walk the million objects that the imports made.
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def quicker_interpreter():
    """Triton's interpreter patches its language in every device function, and builds a table for every dtype."""
    if os.environ.get("TRITON_INTERPRET") != "1" or importlib.util.find_spec("triton") is None:
        yield
        return
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    find_dtype, dtypes = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        name = str(dtype.scalar)
        return dtypes[name] if name in dtypes else dtypes.setdefault(name, find_dtype(dtype))

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(interpreter, "_patch_lang", patch_once)
        patches.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        patches.setattr(interpreter, "_get_np_dtype", numpy_dtype)
        # It does each integer operation again in 64 bits, for a check that only its debug mode reads.
        builder = interpreter.interpreter_builder
        patches.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield


@pytest.fixture
def batch_invariant_layers(monkeypatch):
    """Runs a model's layers one row at a time, for tests that compare a batch with its rows alone.

    Some CPUs round differently at another batch size, which can tip a near tie between two blocks.
    """

    def by_rows(forward):
        return lambda layer, batch: torch.cat([forward(layer, row) for row in batch.split(1)])

    for layer in (torch.nn.Linear, torch.nn.Conv2d, torch.nn.Conv3d):
        monkeypatch.setattr(layer, "forward", by_rows(layer.forward))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("npu") and not (hasattr(torch, "npu") and torch.npu.is_available()):
        pytest.skip("needs an Ascend card")
