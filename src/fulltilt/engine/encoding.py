"""From a batch as it is stored to the one that a stage is given, spread over the devices."""

from typing import Any

from fulltilt.core.algorithm import FromAll, FromEpisodes, FromReplay, FromRollout, FromSequences
from fulltilt.core.spaces import ObservationSpec
from fulltilt.system import sharding


def encoded(spec: ObservationSpec, stage: FromReplay | FromRollout, batch: Any) -> Any:
    if isinstance(stage, FromSequences):
        seen, led_to = sharding.spread((batch.observation, batch.next_observation), axis=1)
        batch = batch._replace(observation=seen, next_observation=led_to)
        return batch.sequences(spec, stage.burn_in)
    if isinstance(stage, FromAll):
        seen, led_to = map(spec.encode, (batch.observation, batch.next_observation))
        return batch._replace(observation=seen, next_observation=led_to)
    batch = sharding.spread(batch, axis=isinstance(stage, FromRollout))
    if isinstance(stage, FromEpisodes):
        return batch._replace(observation=spec.encode(batch.observation))
    if isinstance(stage, FromReplay):
        seen, next_seen = map(spec.encode_history, (batch.observation, batch.next_observation))
        return batch._replace(observation=seen, next_observation=next_seen)
    step = batch.step._replace(observation=spec.encode(batch.step.observation))
    return batch._replace(step=step, next_observation=spec.encode(batch.next_observation))
