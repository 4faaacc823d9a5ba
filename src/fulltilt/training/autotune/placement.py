"""Which devices learn and which one acts."""

from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fulltilt.core.errors import InputError
from fulltilt.engine.schedule import Schedule
from fulltilt.runs.options import Options
from fulltilt.system import backend, sharding


class Placement(NamedTuple):
    learners: list[Any]
    # Where central inference runs, if that is on a device of its own.
    inference: Any

    @property
    def mesh(self) -> Mesh | None:
        return Mesh(np.array(self.learners), (sharding.AXIS,)) if self.learners[1:] else None

    @property
    def home(self) -> Any:
        """Where the learner's arrays live: on its one device, or whole on each of them."""
        return NamedSharding(self.mesh, PartitionSpec()) if self.mesh else self.learners[0]


def choose(options: Options, schedule: Schedule, *, small: bool) -> tuple[dict[str, Any], str]:
    """`devices` and `inference_device`, and why any device is left idle."""
    count = len(backend.find_devices(options.device))
    if options.inference_device and not schedule.actors:
        raise InputError(
            "inference_device is for workers that keep their own pace, which this run does not "
            "have. Leave it out."
        )
    apart = options.inference_device
    if apart is None:
        apart = schedule.actors and not small and count > (options.devices or 1)
    if (wanted := (options.devices or 1) + apart) > count:
        raise InputError(
            f"The run asks for {wanted} devices, and JAX sees {count}. Lower devices"
            f"{', or use --no-inference-device' * apart}."
        )
    shares = schedule.smallest_batch
    if (options.devices or 1) > shares:
        raise InputError(
            f"devices is {options.devices}, but a batch has {shares} to share. Lower it."
        )
    if options.devices:
        learners, why = options.devices, "devices is set"
    elif small:
        learners, why = 1, "an update this small is quicker on one (--devices N shares it anyway)"
    else:
        learners, why = min(count - apart, shares), f"a batch has only {shares} to share"
    idle = count - learners - apart
    note = f"Devices left idle: {idle} of {count}, because {why}." if idle else ""
    return {"devices": learners, "inference_device": apart}, note


def place(options: Options) -> Placement:
    """A run that is resumed with fewer devices takes those that there are."""
    devices = backend.find_devices(options.device)
    apart = bool(options.inference_device) and len(devices) > 1
    learners = devices[: min(options.devices or 1, len(devices) - apart)]
    if len(learners) == 1:
        learners = [backend.find_device(options.device, options.threads or 1)]
    return Placement(learners, devices[-1] if apart else None)
