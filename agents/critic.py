"""What a critic is, and the value function, whose advantages weight the score gradient."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import explained_variance

from curvrl.agents.experience import Experience, Samples
from curvrl.agents.fisher import LinearisedPolicy, linearise
from curvrl.agents.networks import select
from curvrl.agents.objective import Objective, Terms, surrogate
from curvrl.agents.policy import Policy, sample_count
from curvrl.agents.value_fit import fit_values

_FEWEST_IN_FISHER = 256


class Critic(ABC):
    """Its fit is put off until `settle`, so that it can run while the workers collect."""

    _unfinished: Callable[[], None] | None = None

    def take_in(self, experience: Experience, terms: Terms) -> bool:
        """See the newest rollout, and tell whether there is enough to learn from."""
        return True

    @abstractmethod
    def objective(self, policy: Policy, experience: Experience, terms: Terms) -> Objective: ...

    @abstractmethod
    def fit(self, policy: Policy, terms: Terms) -> None: ...

    @abstractmethod
    def stats(self, experience: Experience) -> dict[str, float]: ...

    def settle(self) -> None:
        work, self._unfinished = self._unfinished, None
        if work is not None:
            work()

    def state_dict(self) -> dict[str, Any]:
        """What it holds beyond the policy's own value network."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


def with_smaller_fisher(
    actor: LinearisedPolicy, policy: Policy, inputs: PyTorchObs, masks: torch.Tensor | None, new: int, terms: Terms
) -> LinearisedPolicy:
    """The gradient needs the samples more than the damped Fisher matrix does, whose products are the cost.

    The first `new` of the inputs are the newest.
    """
    count = sample_count(inputs)
    rows: torch.Tensor | slice = slice(new)
    if (size := max(round(new * (terms.recipe.fisher_share or 1)), _FEWEST_IN_FISHER)) < new:
        rows = torch.as_tensor(terms.random.choice(count, size, replace=False), device=policy.network.device)
    elif count == new:
        return actor
    return replace(actor, fisher=linearise(policy, select(inputs, rows), None if masks is None else masks[rows]).fisher)


class ValueCritic(Critic):
    def objective(self, policy: Policy, experience: Experience, terms: Terms) -> Objective:
        recipe = terms.recipe
        self._newest, *earlier = experience.samples(policy)
        parts = [part.rows(slice(None, None, recipe.sub_sampling_factor)) for part in (self._newest, *earlier)]
        batch = Samples.join(parts) if earlier else parts[0]
        actor = linearise(policy, batch.observations, batch.masks)
        actor = with_smaller_fisher(actor, policy, batch.observations, batch.masks, len(parts[0].actions), terms)
        self._actor_parameters = actor.layout.parameters
        return Objective(policy, actor, surrogate(actor, batch, recipe.normalize_advantage), terms.bonus)

    def fit(self, policy: Policy, terms: Terms) -> None:
        self._unfinished = partial(
            fit_values,
            policy.network,
            self._actor_parameters,
            self._newest.observations,
            self._newest.returns,
            epochs=terms.recipe.n_critic_updates,
            batch_size=terms.recipe.batch_size,
            generator=torch.Generator().manual_seed(int(terms.random.integers(2**32))),
        )

    def stats(self, experience: Experience) -> dict[str, float]:
        values, returns = experience.buffer.values.ravel(), experience.buffer.returns.ravel()
        loss = float(((returns - values) ** 2).mean())
        return {"train/value_loss": loss, "train/explained_variance": explained_variance(values, returns)}
