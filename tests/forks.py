"""New processes that start at once: forks of one that has imported JAX and has not started it."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import haste

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["forks", "toys", "fulltilt.training.api", "fulltilt.data.io.detect"]
)


def started(function, *arguments):
    process = CONTEXT.Process(target=_in_haste, args=(function, *arguments), daemon=True)
    process.start()
    return process


def result_of(function, *arguments):
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        return pool.submit(_in_haste, function, *arguments).result()


def _in_haste(function, *arguments):
    haste.compile_for()
    return function(*arguments)
