"""A shop's stock: each morning, choose how much to order. The storeroom limits what is allowed.

This is an ordinary Gymnasium environment, with sb3-contrib's `action_masks`. From here to ONNX:

    fulltilt train ppo examples/inventory.py:Inventory --env-kwargs capacity=50 lead_time=2 \
        --info-keys fill_rate --out runs/shop
    fulltilt eval runs/shop --env examples/inventory.py:Inventory
    fulltilt export runs/shop --out shop.onnx
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

# The mean number of customers, from Monday to Sunday.
DEMAND = (5, 5, 6, 7, 10, 14, 9)


class Inventory(gym.Env):
    """Lost sales, a fixed lead time, and a fee for each delivery. The reward is a day's profit."""

    def __init__(
        self,
        capacity: int = 50,
        lead_time: int = 2,
        max_order: int = 30,
        days: int = 56,
        price: float = 2.0,
        unit_cost: float = 1.0,
        delivery_fee: float = 6.0,
        holding_cost: float = 0.1,
    ) -> None:
        self.capacity, self.lead_time, self.days = capacity, lead_time, days
        self.price, self.unit_cost = price, unit_cost
        self.delivery_fee, self.holding_cost = delivery_fee, holding_cost
        self.action_space = spaces.Discrete(max_order + 1)
        # Quantities are shown as fractions of the capacity.
        self.observation_space = spaces.Dict(
            stock=spaces.Box(0, 1, (1,)),
            on_order=spaces.Box(0, 1, (lead_time,)),
            weekday=spaces.Discrete(7),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.day = self.sold = self.demanded = 0
        self.stock = int(self.np_random.integers(self.capacity // 2 + 1))
        self.on_order = [0] * self.lead_time
        return self._observation(), {}

    def action_masks(self) -> np.ndarray:
        """An order is allowed if it fits beside the stock and what is already on its way."""
        return np.arange(self.action_space.n) <= self._room()

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        order = int(action)
        if order > self._room():
            raise ValueError(f"An order of {order} does not fit: there is room for {self._room()}.")
        self.on_order.append(order)
        self.stock += self.on_order.pop(0)
        demand = int(self.np_random.poisson(DEMAND[self.day % 7]))
        sales = min(demand, self.stock)
        self.stock -= sales
        self.day, self.sold, self.demanded = self.day + 1, self.sold + sales, self.demanded + demand

        cost = self.unit_cost * order + self.delivery_fee * (order > 0)
        profit = self.price * sales - cost - self.holding_cost * self.stock
        info = {"fill_rate": self.sold / max(self.demanded, 1)}
        return self._observation(), profit, False, self.day == self.days, info

    def _room(self) -> int:
        return self.capacity - self.stock - sum(self.on_order)

    def _observation(self) -> dict:
        return {
            "stock": np.array([self.stock / self.capacity], np.float32),
            "on_order": np.array(self.on_order, np.float32) / self.capacity,
            "weekday": self.day % 7,
        }
