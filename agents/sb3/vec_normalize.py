"""The user's `VecMonitor` and `VecNormalize`, which are told of steps that the worlds beneath them have made."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize, unwrap_vec_normalize

from curvrl.agents.buffers.samplers import traced
from curvrl.agents.policy import normaliser
from curvrl.agents.policy.normaliser import Normaliser, keyed
from curvrl.agents.policy.policy import Policy
from curvrl.envs.pool.rollout import STAGGERED, Rollout
from curvrl.envs.worlds.batches import each
from curvrl.errors import require

_NEUTRAL = (VecMonitor, vec_env.VecCheckNan, vec_env.VecVideoRecorder, vec_env.VecTransposeImage)


class Outer:
    """The outermost of them, whose statistics thus stand still during a rollout, and the `inner` environment."""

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
        """Play one raw step to each VecMonitor, which counts and writes its episodes as usual, and adds to `infos`."""
        for layer in self.monitors:
            given_up = np.array([STAGGERED in info for info in infos])
            inner = layer.venv
            layer.venv = SimpleNamespace(step_wait=lambda own=(None, rewards, dones & ~given_up, infos): own)  # type: ignore[assignment]
            try:
                for info, counted in zip(infos, layer.step_wait()[3], strict=True):
                    info.update(counted)
            finally:
                layer.venv = inner
            layer.episode_returns[given_up] = layer.episode_lengths[given_up] = 0

    def monitor_all(self, rollout: Rollout) -> None:
        endings = {(step, world): info for step, world, info in rollout.endings}
        for step, dones in enumerate(rollout.dones if self.monitors else ()):
            self.monitor(rollout.rewards[step], dones, [endings.get((step, world), {}) for world in range(len(dones))])

    def catch_up(self, arrivals: Any, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Let the VecNormalize take in a rollout's outcomes."""
        if (outer := self.normaliser) is None:
            return
        outer.old_obs = each(lambda part: part[-1], arrivals)
        outer.old_reward = rewards[-1]
        if outer.training:
            sums = rewards.astype(float)
            sums[0] += outer.gamma * outer.returns
            traced(sums[::-1], outer.gamma * ~dones[-2::-1])
            outer.returns = sums[-1] * ~dones[-1]
            outer.ret_rms.update(sums.ravel())
        self.observe(each(np.concatenate, arrivals))

    def observe(self, batch: Any) -> None:
        for key, kept in _running(self.normaliser).items() if self.normaliser and self.normaliser.training else ():
            kept.update((batch if key is None else batch[key]).astype(float))


def statistics_of(env: Any) -> dict[str, Any] | None:
    """Those of a VecNormalize anywhere in `env`, as plain values.

    `frames` is how many of its observations the policy sees at once, or the wrapper that keeps us from knowing.
    """
    if (outer := unwrap_vec_normalize(env)) is None:
        return None
    frames: int | str = 1
    while env is not outer:
        if isinstance(env, vec_env.VecFrameStack) and frames == 1 and len(outer.observation_space.shape or ()) == 1:
            frames = env.stacked_obs.n_stack
        elif type(env) not in _NEUTRAL:
            frames = type(env).__name__
        env = env.venv
    running = {key: [own.mean, own.var, own.count] for key, own in _running(outer).items()}
    returns = [float(outer.ret_rms.mean), float(outer.ret_rms.var), outer.ret_rms.count]
    return {
        "observations": running,
        "returns": returns,
        "clip": outer.clip_obs,
        "epsilon": outer.epsilon,
        "frames": frames,
    }


def hand_statistics(saved: dict[str, Any], outer: VecNormalize) -> None:
    """Give them to a VecNormalize that has none of its own yet. A reset or two does not count."""
    running = _running(outer)
    if outer.ret_rms.count >= 1 or any(own.count > 10 * outer.num_envs for own in running.values()):
        return
    require(
        {key: own.mean.size for key, own in running.items()}
        == {key: np.size(own[0]) for key, own in saved["observations"].items()},
        "This VecNormalize does not normalise the same observations as the one that the model was trained in.",
    )
    for key, own in running.items():
        mean, var, own.count = saved["observations"][key]
        own.mean, own.var = (np.array(values).reshape(own.mean.shape) for values in (mean, var))
    if saved["returns"]:
        outer.ret_rms.mean, outer.ret_rms.var, outer.ret_rms.count = saved["returns"]
    outer.clip_obs = saved["clip"]
    outer.epsilon = saved["epsilon"]


def as_normaliser(saved: dict[str, Any], policy: Policy) -> Normaliser:
    """One of ours that does to the policy's observations what the VecNormalize did."""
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
    own = Normaliser(space).to(policy.network.device)
    columns = []
    is_whole = True
    for (path, _), (key, part) in zip(policy.encoder.leaves, keyed(space), strict=True):
        kept = saved["observations"].get(path[0] if path else None)
        is_whole &= kept is not None or not isinstance(part, spaces.Box)
        if key in own.sizes:
            mean, var = (kept[0], kept[1] + saved["epsilon"]) if kept else (0, 1)
            columns.append([np.resize(values, own.sizes[key]) for values in (mean, var)])
    counts = [kept[2] for kept in saved["observations"].values()]
    count = counts[0] if len(counts) == len(own.sizes) else np.inf  # or else the others would begin to move
    mean, var = np.hstack(columns)
    own.load_state_dict(normaliser.statistics(mean, var, count, saved["clip"] if is_whole else np.inf))
    return own


def _running(outer: VecNormalize) -> dict[Any, Any]:
    return {} if not outer.norm_obs else outer.obs_rms if isinstance(outer.obs_rms, dict) else {None: outer.obs_rms}
