"""What is saved of a policy's environment."""

from dataclasses import dataclass
from typing import Any

from curvrl.envs.multiagent.roster import roster_of


@dataclass
class EnvProperties:
    """The facts about the environment that are needed to use the policy, saved for when there is no environment.

    Attributes:
        raw_space: the observation space before SB3 puts an image's channels first.
        has_normaliser_space: whether that is the space of a bypassed `NormalizeObservation`, with its bounds.
        mask_is_observed: whether the action masks are the observation's `action_mask`, so that nobody need pass them.
        outer: the statistics of a VecNormalize.
        actions: what wrappers do to actions.
        robot: how to drive the robot.
        agents, takes_turns: the `Roster` of a PettingZoo environment.
    """

    raw_space: Any
    is_masked: bool = False
    mask_is_observed: bool = False
    has_goals: bool = False
    action_repeat: int = 1
    outer: dict[str, Any] | None = None
    actions: dict[str, Any] | None = None
    robot: dict[str, Any] | None = None
    has_normaliser_space: bool = False
    agents: list[str | int] | None = None
    takes_turns: bool = False

    @property
    def is_simultaneous(self) -> bool:
        return self.agents is not None and not self.takes_turns

    def note_agents(self, env: Any) -> None:
        if roster := roster_of(env):
            self.agents = list(roster.names)
            self.takes_turns = roster.takes_turns
