"""Connects goal relabelling to a VecEnv."""

from collections.abc import Sequence
from typing import Any

from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack, unwrap_vec_wrapper

from curvrl.agents.goals.methods import MethodCaller
from curvrl.agents.goals.relabeller import Relabeller
from curvrl.agents.goals.sampling import FrameStacks
from curvrl.envs.worlds.gym_worlds import CALL_FOR_EACH


def relabeller_for(env: VecEnv, action_repeat: int) -> Relabeller:
    outer_stack = unwrap_vec_wrapper(env, VecFrameStack)
    stacks = FrameStacks(
        new_axis=env.get_attr("stack_size", 0)[0] if env.has_attr("stack_size") else 0,
        last_axis=outer_stack.stacked_obs.n_stack if outer_stack else 1,
    )
    return Relabeller(_method_caller(env), stacks, action_repeat)


def _method_caller(env: VecEnv) -> MethodCaller:
    """Calls a method of one environment, in this process if one lives here, and in as few requests as it allows."""
    inner = env.unwrapped
    indices = 0 if inner.has_attr("np_random") else None  # a batch of environments is asked as a whole
    takes_many_calls = env.has_attr(CALL_FOR_EACH)

    def call(name: str, *arguments: Any) -> Any:
        if isinstance(inner, DummyVecEnv):
            return inner.envs[0].get_wrapper_attr(name)(*arguments)
        return env.env_method(name, *arguments, indices=indices)[0]

    def call_for_each(name: str, argument_lists: Sequence[Sequence[Any]]) -> list[Any]:
        if takes_many_calls:
            return call(CALL_FOR_EACH, name, argument_lists)
        return [call(name, *arguments) for arguments in argument_lists]

    return call_for_each
