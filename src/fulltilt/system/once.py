"""Setting something up once per process, however many threads ask for it at the same time."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def once_per_process(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like `functools.cache`, which alone lets several threads run the first call together."""
    cached: Any = functools.cache(function)
    lock = threading.Lock()

    @functools.wraps(function)
    def locked(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with lock:
            return cached(*arguments, **keywords)

    return locked
