"""Connects goal relabelling to a VecEnv."""

from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, unwrap_vec_wrapper

from curvrl.agents.goals.relabeller import Relabeller
from curvrl.agents.goals.sampling import FrameStacks
from curvrl.agents.sb3.own_env import env_method_caller


def relabeller_for(env: VecEnv, action_repeat: int) -> Relabeller:
    outer_stack = unwrap_vec_wrapper(env, VecFrameStack)
    stacks = FrameStacks(
        new_axis=env.get_attr("stack_size", 0)[0] if env.has_attr("stack_size") else 0,
        last_axis=outer_stack.stacked_obs.n_stack if outer_stack else 1,
    )
    return Relabeller(env_method_caller(env), stacks, action_repeat)
