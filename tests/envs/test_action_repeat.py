"""An action that is held for several steps, in every kind of environment and through a run's files."""

import json

import numpy as np
import onnx
import pytest
from toy_envs import Counter, Counters, counter_vector

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env


@pytest.mark.parametrize("make", [Counter, Counters, counter_vector])
@pytest.mark.parametrize("workers", [1, 2])
def test_rewards_and_costs_are_summed_and_an_episodes_end_stops_the_repeat(make, workers):
    env = make_vec_env(make, 3, workers=workers, action_repeat=3, env_kwargs={"max_episode_steps": 7})
    env.reset()
    obs, rewards, dones, infos = zip(*(env.step(np.float32([[0], [1], [5]])) for _ in range(3)), strict=True)
    assert np.array(obs)[..., 0].T.tolist() == [[3, 6, 0], [3, 0, 3], [0, 0, 0]]
    assert np.array(rewards).T.tolist() == [[6, 15, 7], [6, 9, 6], [1, 1, 1]]
    assert np.array(dones).T.tolist() == [[False, False, True], [False, True, False], [True] * 3]
    assert [[step[index]["cost"] for step in infos] for index in range(3)] == [[3, 3, 1], [3, 2, 3], [1, 1, 1]]
    for info, last_obs, is_truncated, total in ((infos[2][0], 7, True, 28), (infos[1][1], 5, False, 15)):
        assert (info["terminal_observation"], info["TimeLimit.truncated"]) == (last_obs, is_truncated)
        assert info["episode"]["r"] == total
    assert (infos[2][0]["episode"]["l"], env.time_limit) == (3, 3)
    env.close()


def test_invalid_action_repeat_is_refused():
    with pytest.raises(ValueError, match="function of num_envs"):
        make_vec_env(counter_vector(2), action_repeat=2)
    with pytest.raises(ValueError, match="whole number"):
        make_vec_env(Counter, action_repeat=0)


@pytest.mark.filterwarnings("ignore:A zip holds no replay")
def test_action_repeat_survives_loading_evaluation_zip_and_export(curvrl, tmp_path):
    small = "--n-envs 2 --n-steps 8 --steps 16 --workers 1 --actor-layers 4 --critic-layers 4 --eval-episodes 0"
    curvrl(f"train --env Pendulum-v1 --action-repeat 4 --frame-stack 2 {small} --out run")
    agent = TRPO.load(tmp_path / "run")
    env = agent.get_env()
    env.reset()
    assert [env.step(np.zeros((1, 1)))[2][0] for _ in range(50)] == [False] * 49 + [True]

    curvrl(f"train --env Pendulum-v1 --action-repeat 4 {small} --out plain")
    TRPO.load(tmp_path / "plain").save(tmp_path / "model")
    assert curvrl("evaluate plain --json") == curvrl("evaluate model.zip --env Pendulum-v1 --json")
    assert TRPO.load(tmp_path / "model", "Pendulum-v1").get_env().action_repeat == 4
    assert "--action-repeat 4" in curvrl(f"train --env Pendulum-v1 --init-from plain {small} --out other", status=2)

    curvrl("export run --out policy.onnx")
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "policy.onnx").metadata_props}
    assert metadata["action_repeat"] == 4
