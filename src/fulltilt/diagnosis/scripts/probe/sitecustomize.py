"""Starts the probe. Python imports a module of this name before it runs any script."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    spec = importlib.machinery.PathFinder.find_spec(__name__, [x for x in sys.path if x != here])
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    importlib.import_module("_fulltilt_probe.sampler").start()
    _run_the_one_that_this_hides()
