"""The agents of an environment, as its metadata and a saved model describe them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

#: The key of the metadata under which an adapter puts its `Roster`.
ROSTER_KEY = "curvrl_agents"
#: The keys of an observation with simultaneous moves: what the agent sees, which agent it is, and the game's `state()`.
OBSERVATION = "observation"
AGENT_INDEX = "agent_index"
STATE = "state"


class Roster(NamedTuple):
    """
    Attributes:
        names: PettingZoo's `possible_agents`. An agent's index is its place here.
        takes_turns: True for an `AECEnv`, which is one row of a VecEnv. A `ParallelEnv` has a row for each agent.
    """

    names: tuple[str | int, ...]
    takes_turns: bool


def roster_of(env: Any) -> Roster | None:
    """The agents of a VecEnv's environments. None if there is just one."""
    return getattr(env.unwrapped, "metadata", {}).get(ROSTER_KEY)


def rows_per_copy(env: Any) -> int:
    """The number of a VecEnv's rows that belong to one copy of the environment."""
    roster = roster_of(env)
    return 1 if roster is None or roster.takes_turns else len(roster.names)


def copy_count(env: Any) -> int:
    """The number of copies of the environment in a VecEnv, and so the steps that one of its steps counts as."""
    return env.num_envs // rows_per_copy(env)


def plain_name(name: Any) -> str | int:
    """An agent's name in a form that can be saved."""
    return name if type(name) is int else str(name)


def with_agent_index(observation: Any, index: int) -> dict[str, Any]:
    """An agent's observation as the shared policy gets it. A dict keeps its keys, so that an action mask stays one."""
    parts = observation if isinstance(observation, Mapping) else {OBSERVATION: observation}
    return {**parts, AGENT_INDEX: index}
