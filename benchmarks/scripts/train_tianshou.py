"""DQN on CartPole, with Tianshou 2."""

import gymnasium as gym
import harness
from tianshou.algorithm import DQN
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

envs = DummyVectorEnv([lambda: gym.make("CartPole-v1")] * 4)
net = Net(state_shape=(4,), action_shape=2, hidden_sizes=[128, 128])
policy = DiscreteQLearningPolicy(model=net, action_space=envs.action_space[0], eps_training=0.1)
algorithm = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), target_update_freq=320)
buffer = VectorReplayBuffer(20_000, 4)

harness.time_method(DummyVectorEnv, "step", "environment")
harness.time_method(DummyVectorEnv, "reset", "environment")
harness.time_method(Collector, "_compute_action_policy_hidden", "inference")
harness.time_method(DQN, "update", "learner")
for method in ("add", "sample", "__getitem__", "hasnull", "next", "unfinished_index"):
    harness.time_method(VectorReplayBuffer, method, "replay")
algorithm.run_training(
    OffPolicyTrainerParams(
        training_collector=Collector(algorithm, envs, buffer, exploration_noise=True),
        max_epochs=10,
        epoch_num_steps=100_000,
        collection_step_num_env_steps=16,
        update_step_num_gradient_steps_per_sample=0.125,
        batch_size=64,
        show_progress=False,
    )
)
