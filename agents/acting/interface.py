"""What a policy takes and gives, apart from its network."""

from dataclasses import dataclass
from functools import cached_property

from gymnasium import spaces

from curvrl.envs.pool.spaces import ActionParts, Encoder, name_of


@dataclass(frozen=True)
class Interface:
    """
    Attributes:
        critic_only: the keys of the observation that the actor does not see.
        state_size: the size of the hidden state, or 0 if the policy is not recurrent.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    critic_only: tuple[str, ...]
    state_size: int

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.observation_space)

    @cached_property
    def parts(self) -> ActionParts:
        return ActionParts(self.action_space)

    @cached_property
    def is_hidden(self) -> list[bool]:
        """For each leaf of the observation, whether it is only for the critic."""
        names = [f"{name_of(path)}/" for path, _ in self.encoder.leaves]
        return [name.startswith(tuple(f"{key}/" for key in self.critic_only)) for name in names]
