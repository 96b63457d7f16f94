import errno
import math

import pytest

from curvrl.cli.parser import Parser
from curvrl.errors import UserError
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.config_file import read_settings, write_settings
from curvrl.runs.sweep.grid import job_settings


def from_flags(*flags):
    parser = Parser("curvrl train", None)
    parser.add_settings(TrainConfig)
    return TrainConfig.parse(parser.read(["--env", "A-v0", *flags]))


def from_file(path, text):
    path.write_text(text)
    return TrainConfig.parse({"env": "A-v0", **read_settings(path)})


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("steps", "1e6", 1_000_000),
        ("steps", "1_000_000", 1_000_000),
        ("log_std_init", "-1e-1", -0.1),
        ("gamma", "null", None),
        ("gamma", "none", None),
        ("preset", "None", None),
        ("actor_layers", "32", (32,)),
        ("actor_layers", "[32, 16]", (32, 16)),
        ("actor_layers", "[]", ()),
    ],
)
def test_flags_and_files_parse_a_setting_alike(tmp_path, name, text, value):
    for config in from_flags(f"--{name.replace('_', '-')}", text), from_file(tmp_path / "a.yaml", f"{name}: {text}"):
        assert getattr(config, name) == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, False) for text in ("no", "No", "off", "False")),
        *((text, True) for text in ("yes", "ON", "true")),
        *((f"'{text}'", text) for text in ("no", "off", "None", "1e3")),
        ("None", None),
        ("none", "none"),
        ("2024-01-31", "2024-01-31"),
        ("[no, 1e-3]", [False, 0.001]),
        ("{on: no}", {"on": False}),
        (".inf", math.inf),
    ],
)
def test_flags_and_files_parse_an_option_alike_and_it_survives_saving(tmp_path, text, value):
    path = tmp_path / "a.yaml"
    expected = {"my_option": value}
    assert from_file(path, f"env_options:\n  my-option: {text}").env_options == expected
    config = from_flags("--env-options", f"my-option={text}")
    write_settings(path, job_settings(config.model_dump()))
    assert config.env_options == read_settings(path)["env_options"] == expected


def test_dates_colours_and_shrinkage_stay_text(tmp_path):
    assert from_file(tmp_path / "a.toml", "env_options.day = 2024-01-31").env_options == {"day": "2024-01-31"}
    assert from_flags("--env-options", "colour=#ff0000").env_options == {"colour": "#ff0000"}
    assert from_flags("--provider-options", "shrinkage=off").provider_options == {"shrinkage": "off"}


@pytest.mark.parametrize("text", ["steps: yes", "steps: 1.5", "gamma: true", "env_options: &a {b: *a}"])
def test_a_value_of_the_wrong_kind_is_refused(tmp_path, text):
    with pytest.raises(UserError):
        from_file(tmp_path / "a.yaml", text)


def test_a_repeated_flag_adds_to_its_list_or_overrides_with_a_note(capsys):
    assert from_flags("--env-options", "a=1", "--env-options", "b=2").env_options == {"a": 1, "b": 2}
    assert not capsys.readouterr().err
    config = from_flags("--seed", "1", "--seed=2", "--actor-layers", "8", "--actor-layers", "4")
    assert (config.seed, config.actor_layers) == (2, (4,))
    assert "--seed, --actor-layers given more than once" in capsys.readouterr().err
    with pytest.raises(UserError, match="a is given twice"):
        from_flags("--env-options", "a=1", "--env-options", "a=2")


@pytest.mark.parametrize(
    ("error", "message", "status"),
    [
        (TimeoutError(), "error: TimeoutError\n", 1),
        (OSError(errno.EFBIG, "File too large", "run/latest.ckpt"), "error: run/latest.ckpt: File too large.\n", 1),
        (NotADirectoryError(errno.ENOTDIR, "Not a directory", "a.txt/b"), "error: a.txt/b: Not a directory.\n", 2),
    ],
)
def test_only_usage_errors_exit_with_2_and_no_message_is_empty(curvrl, monkeypatch, error, message, status):
    def fail(_):
        raise error

    monkeypatch.setattr("curvrl.cli.compare.compare", fail)
    assert curvrl("compare logs --out out", status) == message
