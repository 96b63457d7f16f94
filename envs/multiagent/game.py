"""What the adapters for simultaneous moves and for turns have in common."""

import sys
from typing import Any

import gymnasium as gym

from curvrl.envs.multiagent.roster import ROSTER_KEY, Roster, plain_name
from curvrl.errors import require


def is_parallel(env: Any) -> bool:
    return "pettingzoo" in sys.modules and isinstance(env, sys.modules["pettingzoo"].ParallelEnv)


def is_game(env: Any) -> bool:
    """Whether `env` is a PettingZoo environment of either kind."""
    return is_parallel(env) or ("pettingzoo" in sys.modules and isinstance(env, sys.modules["pettingzoo"].AECEnv))


class GameAdapter(gym.Env):
    """A PettingZoo environment behind Gymnasium's interface, with the spaces of one agent.

    Attributes that the adapter lacks are read from the game, and set on it.

    Attributes:
        names: the game's `possible_agents`.
    """

    def __init__(self, game: Any) -> None:
        require(
            getattr(game, "possible_agents", None),
            f"{game} must list in possible_agents every agent that can ever take part.",
        )
        self.game = game
        self.names = list(game.possible_agents)
        self.observation_space = self._shared_space("observation")
        self.action_space = self._shared_space("action")
        roster = Roster(tuple(map(plain_name, self.names)), takes_turns=not is_parallel(game))
        self.metadata = {"render_modes": [], **getattr(game, "metadata", {}), ROSTER_KEY: roster}
        # `Isolated` looks at an environment's callable attributes. This one tells it that the game needs isolation.
        self._game_step = game.step

    @property
    def render_mode(self) -> str | None:
        return getattr(self.game.unwrapped, "render_mode", None)

    @render_mode.setter
    def render_mode(self, mode: str | None) -> None:
        self.game.unwrapped.render_mode = mode

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "game":
            raise AttributeError(name)
        return getattr(self.game if hasattr(self.game, name) else self.game.unwrapped, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if name in vars(self) or not hasattr(self.game.unwrapped, name):
            return super().set_wrapper_attr(name, value, force=force)
        setattr(self.game.unwrapped, name, value)
        return True

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()

    def _shared_space(self, kind: str) -> gym.Space:
        space_of = getattr(self.game, f"{kind}_space")
        first, *others = self.names
        for name in others:
            require(
                space_of(name) == space_of(first),
                f"The agents share one policy, but {first!r} has the {kind} space {space_of(first)!s:.120}, and "
                f"{name!r} has {space_of(name)!s:.120}. Make them equal, as SuperSuit's pad_observations_v0 and "
                "pad_action_space_v0 do.",
            )
        return space_of(first)
