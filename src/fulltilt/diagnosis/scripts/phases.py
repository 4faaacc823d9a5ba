"""The phase that a stack belongs to, by the libraries and the names of the functions in it.

Functions are matched by class and name, and never by line, so that new versions still match.
What this cannot place is left to `blocks.py`, which reads the script's own loops.
"""

import functools
import re
import sys

from fulltilt.diagnosis.scripts.records import Frame, Function, Stack

UNEXPLAINED = "unexplained"
ALL = (
    *("environment", "inference", "replay", "transfer", "learner"),
    *("evaluation", "logging", "checkpoint", "compile", UNEXPLAINED),
)
# Not phases of their own. A network's pass is inference or learning, by what called it, and a
# library's loop or callback is a place in which other phases happen.
NETWORK, LIBRARY_LOOP, CALLBACK = "network", "library loop", "callback"
# These claim all that they call: an evaluation's steps are not the environment's time.
_CLAIMING = ("evaluation", "environment", "checkpoint", "logging")

_GENERAL = {"torch", "numpy", "jax", "jaxlib", "numba", *sys.stdlib_module_names}
_COMPILES = (
    r"numba\.core\.dispatcher:_?compile|torch\._dynamo\.convert_frame:"
    r"|jax\._src\.(compiler:|interpreters\.(partial_eval:trace_to_jaxpr|mlir:lower_jaxpr_to_module))"
)
_BASELINES = "(stable_baselines3|sb3_contrib|sbx)"
# The first match counts. Each pattern is tried on "module:function", and on "class:function".
_OF_LIBRARIES = [
    (_COMPILES, "compile"),
    (rf"{_BASELINES}\.common\..*evaluation:|.*EvalCallback:_on_step", "evaluation"),
    (rf"{_BASELINES}.*:_?(dump_logs|update_info_buffer)$|{_BASELINES}.*\.logger:", "logging"),
    (rf"{_BASELINES}.*:(save|save_replay_buffer)$", "checkpoint"),
    (rf"{_BASELINES}.*:(obs_as_tensor|to_torch)$", "transfer"),
    (rf"{_BASELINES}.*(buffers?[.:]|:_store_transition$)", "replay"),
    (rf"{_BASELINES}.*\.BaseAlgorithm:_?train$", "learner"),
    (rf"{_BASELINES}.*\.BaseAlgorithm:(predict|_sample_action)$", "inference"),
    (rf"{_BASELINES}.*:(collect_rollouts|learn)$", LIBRARY_LOOP),
    (rf"{_BASELINES}.*\.BaseCallback:_on_", CALLBACK),
    (rf"{_BASELINES}.*\.Base(Model|Policy|JaxPolicy):", NETWORK),
    (r"d3rlpy\.metrics", "evaluation"),
    (r"d3rlpy\.logging", "logging"),
    (r"d3rlpy.*:(save|save_model|save_policy|save_config)$", "checkpoint"),
    (r"d3rlpy\.torch_utility:(from_batch|convert_to_torch)", "transfer"),
    (r"d3rlpy\.dataset", "replay"),
    (r"d3rlpy\.algos.*:(update|inner_update)$", "learner"),
    (r"d3rlpy\.algos.*:(predict|sample_action|sample)$", "inference"),
    (r"d3rlpy\.algos.*:(fitter|fit_online)$|tianshou\.trainer:run$", LIBRARY_LOOP),
    (r"tianshou\.trainer.*:_?(test_episode|test_step|collect_test_episodes)", "evaluation"),
    (r"tianshou\.utils\.logger", "logging"),
    (r"tianshou\.data\.utils\.converter:to_(torch|numpy)", "transfer"),
    (r"tianshou\.data\.buffer", "replay"),
    (r"tianshou\.(policy|algorithm).*:_?update$", "learner"),
    (r"tianshou\.data\.collector:_compute_action", "inference"),
    (r"tianshou\.data\.collector", LIBRARY_LOOP),
    (r"tianshou\.(policy|algorithm)", NETWORK),
    (r"(torch\.utils\.tensorboard|tensorboardX?|wandb|mlflow|tqdm|rich|structlog)\b", "logging"),
    (r"(logging|csv|matplotlib|imageio|moviepy)\b", "logging"),
    (r"torch\.serialization:save$", "checkpoint"),
    (r"torch\.utils\.data", "replay"),
    (r"torch\.optim.*:(step|wrapper|zero_grad)$", "learner"),
    (
        r"torch\.autograd:|torch\._tensor:backward|torch\.nn\.utils\.clip_grad",
        "learner",
    ),
    (r"torch\.(nn|distributions)\b", NETWORK),
]
_BUFFER = r"(Buffer|Replay|Memory|Experience|Storage)\w*$"
# For the user's own functions, by a word of the name.
_OF_NAMES = [
    (r"eval(uate|uation|uator)?|test|validate|validation", "evaluation"),
    (r"log(?!_?(prob|std|pi|alpha|ratio|lik))|logs|logger|logging|report|plot|render", "logging"),
    (r"checkpoint|save(?!_(transition|experience|step))", "checkpoint"),
]


def of_function(function: Function) -> str | None:
    """The phase or the place that a function stands for, if any."""
    if function.is_of_environment and re.match(r"step|reset", function.name):
        return "environment"
    names = [f"{owner}:{function.name}" for owner in (function.module, *function.classes)]
    if function.is_own:
        own_class = function.classes[0].rpartition(".")[2] if function.classes else ""
        is_module = any(name.startswith("torch.nn.") for name in names[1:])
        if re.search(_BUFFER, own_class) and not is_module:
            return "replay"
        if not (is_module or function.is_of_environment):
            named = of_words(function.name) or of_words(own_class)
            if named:
                return named
        # The user's own module may have any name, but a class of theirs may extend a library's.
        names = names[2:]
    for pattern, phase in _OF_LIBRARIES:
        if any(re.match(pattern, name) for name in names):
            return phase
    return None


def of_words(name: str) -> str | None:
    """The phase that a name such as `evaluate_agent` or `VideoLogger` announces."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    for pattern, phase in _OF_NAMES:
        if re.search(rf"(^|_)({pattern})(_|$)", words):
            return phase
    return None


def of_marks(marks: list[str | None]) -> str | None:
    """The phase of a stack whose frames have these results of `of_function`, or `NETWORK`."""
    if "compile" in marks:
        return "compile"
    claimed = next((mark for mark in marks if mark in _CLAIMING), None)
    if CALLBACK in marks:
        # A callback that plays is evaluating. Most others keep records.
        plays = claimed == "environment" or "inference" in marks
        return "evaluation" if plays else claimed or "logging"
    if claimed:
        return claimed
    for phase in ("transfer", "replay", "learner", "inference"):
        if phase in marks:
            return phase
    if LIBRARY_LOOP in marks:
        innermost = len(marks) - marks[::-1].index(LIBRARY_LOOP)
        return "inference" if NETWORK in marks[innermost:] else UNEXPLAINED
    return NETWORK if NETWORK in marks else None


def is_importing(stack: Stack) -> bool:
    return any(frame.function.name == "_find_and_load" for frame in stack)


def is_starting_up(stack: Stack) -> bool:
    """Whether it imports or compiles, which a long run mostly does once."""
    return is_importing(stack) or any(_compiles(frame.function) for frame in stack)


@functools.lru_cache(10_000)
def _compiles(function: Function) -> bool:
    return bool(re.match(_COMPILES, f"{function.module}:{function.name}"))


def frame_to_blame(stack: Stack, marks: list[str | None], phase: str) -> Frame:
    """The line to show for a stack: the user's own where the phase has one, or else the library's.

    Python's, PyTorch's and NumPy's insides are passed over, since nobody will change those.
    """
    start = marks.index(phase) if phase in marks else 0
    if phase == "compile":
        # What matters is the call that set the compiler off.
        stack, start = stack[: start or None], 0
    if phase == "logging" and start and stack[start - 1].function.is_own:
        # The remedy is to call the logger less, and not to change it.
        start -= 1
    for frames in (stack[start:], stack):
        if own := [frame for frame in frames if frame.function.is_own]:
            return own[-1]
        if library := [x for x in frames if x.function.module.partition(".")[0] not in _GENERAL]:
            return library[-1]
    return stack[-1]
