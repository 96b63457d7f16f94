"""Playing an exported policy with Gymnasium and ONNX Runtime alone. This file must import neither torch nor curvrl."""

import sys
from contextlib import closing

import gymnasium as gym
import onnxruntime


def play_exported(path: str, env_id: str, episodes: int) -> dict[str, float | bool]:
    session = onnxruntime.InferenceSession(path)
    total_reward = 0.0
    with closing(gym.make(f"pybullet_envs_gymnasium:{env_id}")) as env:
        for seed in range(episodes):
            observation, _ = env.reset(seed=seed)
            done = False
            while not done:
                action = session.run(None, {"observation": observation[None]})[0][0]
                observation, reward, terminated, truncated, _ = env.step(action)
                total_reward += float(reward)
                done = terminated or truncated
    return {"onnxruntime": round(total_reward / episodes, 1), "loaded torch": "torch" in sys.modules}
