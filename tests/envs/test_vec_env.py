import subprocess
import sys

import numpy as np
import psutil
import pytest
import toy_envs

from curvrl.envs import make_vec_env
from curvrl.errors import TrainingError


def run_python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)


def test_nearby_seeds_share_no_stream_and_a_seed_repeats():
    def starts(seed):
        return [row.tobytes() for row in make_vec_env("Pendulum-v1", 4, seed, workers=1).reset()]

    assert len({row for seed in range(5) for row in starts(seed)}) == 20
    assert starts(3) == starts(3)


@pytest.mark.parametrize("env_id", ["Echo-v0", "curvrl/Basketball-v0"])
def test_workers_know_registered_ids_and_do_not_change_results(env_id):
    results = []
    for workers in (1, 2):
        env = make_vec_env(env_id, 3, 0, workers=workers)
        env.reset()
        actions = np.random.default_rng(0).uniform(-1, 1, (30, 3, *env.action_space.shape))
        results.append([np.column_stack(env.step(action)[:3]) for action in actions])
        env.close()
    np.testing.assert_array_equal(*results)


def test_attributes_and_methods_reach_the_right_env():
    env = make_vec_env(toy_envs.Clock, 3, workers=2)
    env.set_attr("fail_at", 7, indices=2)
    assert env.get_attr("fail_at") == [0, 0, 7]
    assert env.env_method("reset", seed=1, indices=[1])[0][0].tolist() == [0]
    env.close()


@pytest.mark.parametrize("fault, error, message", [("exit", TrainingError, "status 3"), ("raise", KeyError, "broke")])
def test_a_failing_worker_gives_an_error(fault, error, message):
    env = make_vec_env(toy_envs.Clock, 2, workers=2, env_kwargs={"fault": fault})
    env.reset()
    with pytest.raises(error, match=message):
        env.step(np.zeros((2, 1)))
    env.close()


def test_no_worker_outlives_a_killed_parent():
    script = (
        "from curvrl.envs import make_vec_env; import time;"
        "env = make_vec_env('HopperBulletEnv-v0', 2, workers=2); print(flush=True); time.sleep(99)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"\n"
        workers = psutil.Process(parent.pid).children()
        assert [worker.environ()["OMP_NUM_THREADS"] for worker in workers] == ["1", "1"]
        parent.kill()
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)


def test_the_other_pybullet_tasks_work_without_a_banner():
    result = run_python(
        "from curvrl.envs import make_vec_env; env = make_vec_env('ReacherBulletEnv-v0', 2, workers=1);"
        "print(env.reset().shape); env.close()"
    )
    assert result.stdout == "(2, 9)\n"


def test_an_unknown_id_or_option_gets_the_nearest_names():
    with pytest.raises(ValueError, match="Nearest: HopperBulletEnv-v0"):
        make_vec_env("hopperbullet-v0")
    with pytest.raises(ValueError, match="Nearest: rim_radius"):
        make_vec_env("curvrl/Basketball-v0", env_kwargs={"rimradius": 1})
