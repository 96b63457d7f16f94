import pytest
from stable_baselines3.common.evaluation import evaluate_policy

from curvrl.agents import NPG, TRPO
from curvrl.envs import make_vec_env
from curvrl.errors import UserError
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.config_file import read_settings

CLEAN = {"env": "Echo-v0", "target_kl": 0.002, "provider_options": {"damping": 0.3}}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", b"env: Echo-v0\ntarget_kl: 2e-3\nprovider_options:\n  damping: 0.3\n"),
        ("a.yml", b"\xef\xbb\xbf# mine\r\nENV: Echo-v0\r\n\r\ntarget-kl: .002\r\nprovider_options: {damping: 0.3}"),
        ("a.json", '{"env": "Echo-v0", "target_kl": "0.002", "provider_options": {"damping": 0.3}}'.encode("utf-16")),
        ("a.TOML", b'env = "Echo-v0"\ntarget_kl = 0.002\n[provider_options]\ndamping = 0.3\n'),
    ],
)
def test_config_files_are_read_in_any_format_and_encoding(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert TrainConfig.parse(read_settings(tmp_path / name)) == TrainConfig.parse(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("env: a\nseed: 1\nseed: 2\n", "line 3"),
        ("env: a\ntarget-kl: 1\ntarget_kl: 2\n", "target_kl twice"),
        ("env: a\ntargetkl: 1\n", "Nearest: target_kl"),
        ("env: a\ngamma: 0,99\n", "gamma cannot be '0,99'"),
        ("env: !!python/object/apply:os.getcwd []\n", "Cannot read"),
        ("", "must hold settings"),
        ("#" * 1_000_001, "limit"),
    ],
    ids=range(7),
)
def test_a_mistake_in_a_file_is_named(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        TrainConfig.parse(read_settings(tmp_path / "a.yaml"))


def test_flags_override_the_file_which_overrides_the_preset(curvrl, tmp_path):
    (tmp_path / "a.yaml").write_text("preset: thesis\ngamma: 0.5\nn_steps: 9\nprovider_options: {beta1: '0.3'}\n")
    curvrl("train --env toy_envs:Echo-v0 --config a.yaml --n-steps 4 --steps 1 --workers 1 --out run")
    saved = read_settings(tmp_path / "run/config.yaml")
    assert (saved["n_steps"], saved["gamma"], saved["final_gamma"], saved["gae_lambda"]) == (4, 0.5, None, 0.97)
    assert (saved["provider_options"]["beta1"], saved["provider_options"]["beta2"]) == (0.3, 0.1)


@pytest.mark.parametrize("algorithm", [NPG, TRPO])
def test_the_thesis_preset_builds_the_agent_of_table_d2(algorithm):
    agent = algorithm("MlpPolicy", "HopperBulletEnv-v0", preset="thesis")

    def layers(network):
        return [getattr(layer, "out_features", type(layer).__name__) for layer in network]

    networks = agent.policy.mlp_extractor
    critic = agent.policy.optimizer.defaults
    provider = agent.provider
    assert (layers(networks.policy_net), layers(networks.value_net)) == ([64, "Tanh"], [64, "ReLU", 64, "ReLU"])
    assert (agent.n_steps * agent.n_envs, 2 * agent.target_kl) == (5000, 0.005)
    assert (agent.gamma, agent.final_gamma, agent.gae_lambda) == (0.995, None, 0.97)
    assert (agent.batch_size, agent.n_critic_updates, critic["lr"], critic["weight_decay"]) == (64, 2, 1e-3, 1e-3)
    assert (provider.beta1, provider.beta2, provider.damping, provider.max_steps) == (0.1, 0.1, 1e-4, 10)
    assert (provider.lag_rule, provider.shrinkage, provider.lanczos_steps) == ("optimal", "lanczos", 5)
    assert not any([agent.anneal, agent.final_std_ratio, agent.bound_coef, agent.reused_rollouts])
    assert agent.trainer.policy.normaliser is None and not agent.normalize


def test_a_saved_config_spells_out_every_default_and_repeats_the_run(curvrl, tmp_path):
    curvrl("train --env toy_envs:Echo-v0 --steps 1100 --workers 1 --out first")
    curvrl("train --config first/config.yaml --out second")
    unset = {name for name, value in read_settings(tmp_path / "first/config.yaml").items() if value is None}
    resolved_by_agent = {
        "gamma",
        "final_gamma",
        "gae_lambda",
        "log_std_init",
        "n_critic_updates",
        "n_critics",
        "update_ratio",
        "learning_starts",
        "actor_starts",
        "actor_input_decay",
        "adapt_horizon",
        "adapt_noise",
        "convolutions",
        "noise_correlation",
    }
    off_by_default = {"preset", "init_from", "imitate", "add_transitions", "cost_limit", "episodes_per_update"}
    assert unset == off_by_default | resolved_by_agent
    assert curvrl("evaluate first --json") == curvrl("evaluate second --json")


def test_a_flag_turns_the_noise_schedule_off(curvrl, tmp_path):
    curvrl("train --env toy_envs:Echo-v0 --final-std-ratio None --n-steps 2 --steps 1 --workers 1 --out run")
    assert read_settings(tmp_path / "run/config.yaml")["final_std_ratio"] is None


@pytest.mark.filterwarnings("ignore:Every reward")
@pytest.mark.slow
def test_acrobot_learns_to_reach_its_goal():
    env = make_vec_env("Acrobot-v1", 16, 0, workers=1)
    agent = TRPO("MlpPolicy", env, gradient="score", anneal=False, seed=0)
    # Stochastic actions: an untrained policy's deterministic actions may swing up by luck.
    assert evaluate_policy(agent, env, 16, deterministic=False)[0] < -480
    assert evaluate_policy(agent.learn(30_000), env, 16, deterministic=False)[0] > -400


def test_provider_options_are_dropped_when_a_flag_picks_an_unrelated_provider(curvrl, tmp_path):
    curvrl("train --env toy_envs:Echo-v0 --provider-options damping=7 --n-steps 2 --steps 1 --workers 1 --out first")
    curvrl("train --config first/config.yaml --provider cg --out cg")
    curvrl("train --config first/config.yaml --provider adacurv-amsgrad --out amsgrad")
    cg, amsgrad = (read_settings(tmp_path / name / "config.yaml")["provider_options"] for name in ("cg", "amsgrad"))
    assert (cg["damping"], cg["warm_start"], amsgrad["damping"]) == (0.05, 0, 7) and "beta1" not in cg
