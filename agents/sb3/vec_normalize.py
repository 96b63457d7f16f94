"""Keeps the user's `VecMonitor` and `VecNormalize` up to date, while rollouts step the environment beneath them."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize, unwrap_vec_normalize

from curvrl.agents.buffers.samplers import discounted_backward_sum
from curvrl.agents.policy import normaliser
from curvrl.agents.policy.normaliser import Normaliser, keyed
from curvrl.agents.policy.policy import Policy
from curvrl.envs.multiagent.roster import roster_of
from curvrl.envs.pool.rollout import STAGGERED, Rollout
from curvrl.envs.worlds.batches import map_arrays
from curvrl.errors import require

#: Wrappers that may lie around a VecNormalize without making its statistics unusable for the policy.
_NEUTRAL_WRAPPERS = (VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder, vec_env.VecTransposeImage)


class OuterWrappers:
    """The outermost VecMonitors and VecNormalize of an environment, and the `inner` VecEnv that they wrap.

    Rollouts step `inner` directly, so the VecNormalize's statistics stay fixed during a rollout.
    """

    def __init__(self, env: Any) -> None:
        self.monitors: list[VecMonitor] = []
        self.normaliser: VecNormalize | None = None
        while type(env) is VecMonitor or (type(env) is VecNormalize and not self.normaliser):
            if isinstance(env, VecMonitor):
                self.monitors.insert(0, env)
            else:
                self.normaliser = env
            env = env.venv
        self.inner: VecEnv = env

    def monitor(self, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Replay one raw step to each VecMonitor, which counts and writes episodes as usual, and adds to `infos`."""
        for monitor in self.monitors:
            is_early_reset = np.array([STAGGERED in info for info in infos])
            inner = monitor.venv
            step_result = (None, rewards, dones & ~is_early_reset, infos)
            monitor.venv = SimpleNamespace(step_wait=lambda result=step_result: result)  # type: ignore[assignment]
            try:
                monitored_infos = monitor.step_wait()[3]
            finally:
                monitor.venv = inner
            if roster_of(self.inner) is None:  # a VecMonitor knows nothing of turns or of absent agents
                for info, monitored_info in zip(infos, monitored_infos, strict=True):
                    info.update(monitored_info)
            monitor.episode_returns[is_early_reset] = monitor.episode_lengths[is_early_reset] = 0

    def monitor_all(self, rollout: Rollout) -> None:
        """Replay every step of a rollout to the VecMonitors."""
        endings = {(step, env_index): info for step, env_index, info in rollout.endings}
        for step, dones in enumerate(rollout.dones if self.monitors else ()):
            self.monitor(
                rollout.rewards[step], dones, [endings.get((step, env_index), {}) for env_index in range(len(dones))]
            )

    def update_statistics(self, next_obs: Any, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Update the VecNormalize from a rollout. Every array has the leading shape (n_steps, n_envs)."""
        if (wrapper := self.normaliser) is None:
            return
        wrapper.old_obs = map_arrays(lambda part: part[-1], next_obs)
        wrapper.old_reward = rewards[-1]
        if wrapper.training:
            returns = rewards.astype(float)
            returns[0] += wrapper.gamma * wrapper.returns
            discounted_backward_sum(returns[::-1], wrapper.gamma * ~dones[-2::-1])
            wrapper.returns = returns[-1] * ~dones[-1]
            wrapper.ret_rms.update(returns.ravel())
        self.observe(map_arrays(np.concatenate, next_obs))

    def observe(self, batch: Any) -> None:
        """Update the VecNormalize's observation statistics from a batch of raw observations, if it is training."""
        if self.normaliser and self.normaliser.training:
            for key, rms in _obs_statistics(self.normaliser).items():
                rms.update((batch if key is None else batch[key]).astype(float))


def statistics_of(env: Any) -> dict[str, Any] | None:
    """Return the statistics of a VecNormalize anywhere in `env` as plain values, or None if there is none.

    `frames` is the number of its observations that the policy sees at once, or the name of a wrapper that hides this.
    """
    if (wrapper := unwrap_vec_normalize(env)) is None:
        return None
    frames: int | str = 1
    while env is not wrapper:
        if isinstance(env, vec_env.VecFrameStack) and frames == 1 and len(wrapper.observation_space.shape or ()) == 1:
            frames = env.stacked_obs.n_stack
        elif type(env) not in _NEUTRAL_WRAPPERS:
            frames = type(env).__name__
        env = env.venv
    running = {key: [rms.mean, rms.var, rms.count] for key, rms in _obs_statistics(wrapper).items()}
    returns = [float(wrapper.ret_rms.mean), float(wrapper.ret_rms.var), wrapper.ret_rms.count]
    return {
        "observations": running,
        "returns": returns,
        "clip": wrapper.clip_obs,
        "epsilon": wrapper.epsilon,
        "frames": frames,
    }


def restore_statistics(saved: dict[str, Any], wrapper: VecNormalize) -> None:
    """Copy `saved` statistics into a VecNormalize that has none yet. Those from a few resets do not count."""
    running = _obs_statistics(wrapper)
    if wrapper.ret_rms.count >= 1 or any(rms.count > 10 * wrapper.num_envs for rms in running.values()):
        return
    require(
        {key: rms.mean.size for key, rms in running.items()}
        == {key: np.size(moments[0]) for key, moments in saved["observations"].items()},
        "This VecNormalize does not normalise the same observations as the one that the model was trained in.",
    )
    for key, rms in running.items():
        mean, var, rms.count = saved["observations"][key]
        rms.mean, rms.var = (np.array(values).reshape(rms.mean.shape) for values in (mean, var))
    if saved["returns"]:
        wrapper.ret_rms.mean, wrapper.ret_rms.var, wrapper.ret_rms.count = saved["returns"]
    wrapper.clip_obs = saved["clip"]
    wrapper.epsilon = saved["epsilon"]


def as_normaliser(saved: dict[str, Any], policy: Policy) -> Normaliser:
    """Build a `Normaliser` that transforms the policy's observations as the `saved` VecNormalize did."""
    require(
        saved["observations"] is not None,
        "This model was trained inside a VecNormalize whose statistics it lacks. This adds them: "
        "TRPO.load(path, VecNormalize.load(statistics, env)).save(new_path)",
    )
    frames = saved["frames"]
    space = policy.network.observation_space
    require(
        isinstance(frames, int), f"The statistics of a VecNormalize beneath a {frames} cannot be put in the policy."
    )
    converted = Normaliser(space).to(policy.network.device)
    columns = []
    covers_all_boxes = True
    for (path, _), (key, part) in zip(policy.encoder.leaves, keyed(space), strict=True):
        moments = saved["observations"].get(path[0] if path else None)
        covers_all_boxes &= moments is not None or not isinstance(part, spaces.Box)
        if key in converted.sizes:
            mean, var = (moments[0], moments[1] + saved["epsilon"]) if moments else (0, 1)
            columns.append([np.resize(values, converted.sizes[key]) for values in (mean, var)])
    counts = [moments[2] for moments in saved["observations"].values()]
    count = (
        counts[0] if len(counts) == len(converted.sizes) else np.inf
    )  # inf freezes them, so unnormalised parts stay so
    mean, var = np.hstack(columns)
    converted.load_state_dict(normaliser.statistics(mean, var, count, saved["clip"] if covers_all_boxes else np.inf))
    return converted


def _obs_statistics(wrapper: VecNormalize) -> dict[Any, Any]:
    """Return the running statistics by observation key. The key is None if the observation is not a dict."""
    if not wrapper.norm_obs:
        return {}
    return wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
