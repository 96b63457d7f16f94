"""Speed optimisations of the update and of start-up, checked against the straightforward computations."""

import subprocess
import sys
import threading

import pytest
import torch
from driving import linearised
from torch.testing import assert_close
from toy_envs import ACTION_SPACES, Echo, Point
from toy_providers import Spy

from curvrl.agents import TRPO
from curvrl.envs import make_vec_env


def test_a_run_with_a_second_thread_ends_with_the_same_weights_and_leaves_no_thread():
    def trained(threads):
        seen = []
        torch.set_num_threads(threads)
        try:
            settings = {"n_steps": 300, "learning_starts": 300, "actor_starts": 0, "update_ratio": 0.02}
            agent = TRPO("MlpPolicy", Point(), seed=0, **settings)
            agent.learn(900, lambda *_: seen.extend(thread.name for thread in threading.enumerate()) or True)
        finally:
            torch.set_num_threads(1)
        assert any("kernels" in name for name in seen) == (threads > 1)
        return agent.policy.state_dict()

    assert_close(trained(2), trained(1), rtol=0, atol=0)
    assert not any("kernels" in thread.name for thread in threading.enumerate())


@pytest.mark.parametrize("decay", [0, 0.1])
def test_the_critics_steps_are_those_of_torchs_adam(decay):
    def trained(**policy_kwargs):
        options = {"optimizer_kwargs": {"eps": 1e-5, "weight_decay": decay}, **policy_kwargs}
        settings = {
            "n_steps": 40,
            "batch_size": 16,
            "gradient": "score",
            "n_critic_updates": 3,
            "target_kl": lambda _: 0,
        }
        return TRPO("MlpPolicy", Point(), policy_kwargs=options, seed=0, **settings).learn(80).policy

    ours = trained()
    reference = trained(optimizer_class=torch.optim.Adam)
    assert_close(ours.state_dict(), reference.state_dict())
    assert_close(ours.optimizer.state_dict()["state"], reference.optimizer.state_dict()["state"])


@pytest.mark.parametrize("actions", ACTION_SPACES)
def test_values_and_log_probabilities_are_those_of_sb3(actions):
    agent = TRPO("MlpPolicy", Echo(actions), gradient="score", n_steps=40, seed=0).learn(40)
    obs = torch.randn(9, 2)
    sampled_actions, values, log_probs = agent.policy(obs)
    policy = agent.trainer.policy
    our_log_probs = policy.head.log_prob(linearised(policy, obs).outputs, sampled_actions.reshape(9, -1).float())
    assert_close((torch.tensor(policy.values(obs.numpy(), None))[:, None], our_log_probs), (values, log_probs))


def test_a_hook_on_the_critics_optimizer_sees_each_step():
    agent = TRPO("MlpPolicy", Point(), gradient="score", n_steps=40, batch_size=16, n_critic_updates=3)
    steps = []
    agent.policy.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    agent.learn(40)
    assert len(steps) == 9


def test_the_fisher_matrix_of_a_share_of_the_samples_is_near_that_of_all():
    def curvature(share):
        env = make_vec_env(Point, 16, 0, workers=1)
        spy = Spy()
        agent = TRPO("MlpPolicy", env, gradient="score", provider=spy, fisher_share=share, n_critic_updates=0, seed=0)
        return agent.learn(1).provider.curvature

    subsampled = curvature(0.25)
    full = curvature(1)
    vector = torch.randn(len(full.params))
    assert (subsampled.n_samples, full.n_samples) == (512, 2048)
    assert (subsampled(vector) - full(vector)).norm() < 0.15 * full(vector).norm()


def test_loading_and_evaluating_a_model_do_not_import_numba(tmp_path):
    TRPO("MlpPolicy", "Pendulum-v1", n_envs=1).save(tmp_path / "model.zip")
    program = """
import sys
from curvrl.cli import main

assert main("evaluate model.zip --env Pendulum-v1 --episodes 1".split()) == 0
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_workers_start_before_torch_is_imported_and_dynamo_is_never_imported(tmp_path):
    program = """
import sys
from curvrl.cli import main
from curvrl.envs.pool import workers

start = workers.start_workers
early = []
workers.start_workers = lambda makers: (early.append("torch" not in sys.modules), start(makers))[1]
command = "train --env Pendulum-v1 --steps 64 --learning-starts 32 --n-steps 2 --workers 2 --eval-episodes 0"
assert main(command.split()) == 0
assert early == [True] and not {"torch._dynamo", "sympy"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
