"""For any input, the settings parsers return a value or raise `UserError`, quickly and in little memory."""

import json
import random
import time
import tracemalloc
from contextlib import contextmanager, suppress

import pytest

from curvrl.common import exact
from curvrl.errors import UserError
from curvrl.runs.run.config import TrainConfig
from curvrl.runs.run.config_file import parse_value, read_settings, write_settings
from curvrl.runs.sweep.space import checked

SAMPLES = {
    "a.yaml": "env: A-v0\nsteps: 1e3\nactor_layers: [8, 8]\nenv_options: &o\n  pay: {0: 1}\nprovider_options: *o\n",
    "a.json": '{"env": "A-v0", "wrappers": [{"a:B": {"c": [1.5, null]}}], "code": {}, "seed": 3}',
    "a.toml": 'env = "A-v0"\ngamma = 0.9\n[env_options]\nday = 2024-01-31\nsizes = [1, {a = 2}]\n',
    "space.yaml": "gamma: {low: 0.5, high: 0.9, log: no}\nn_steps: [8, 16]\nenv_options: {a: {low: 1, high: 3}}\n",
}
PIECES = [
    *"[]{}:,-?&*!|>'\"#%=.\\\n\t\0\x85\ufeff é9",
    *(
        "<<: ",
        "*o",
        "&o ",
        "---\n",
        "%YAML 1.1\n---\n",
        ".nan",
        "1e999",
        "9" * 400,
        "0x",
        "0o",
        "_",
        "~",
        "\\U99999999",
    ),
    *(f"!!{tag} " for tag in ("bool", "int", "float", "set", "omap", "pairs", "binary", "str", "timestamp", "map")),
    *("!!python/tuple ", "!!python/name:os.system ", "\\ud800", "[]", "{}"),
]
SCALARS = [None, True, 0, -7, 2**70, 1.0, 1e-9, 1e22, float("nan"), float("-inf")]
SCALARS += ["", "1", "1e3", "no", "off", "None", "~", "=", "<<", "a-b", "2024-01-31", "0o7", "1_0", "!tuple", "!dict"]
SCALARS += ["a: b", " #", "é\x85\u2028", "a\n\nb ", "long  words " * 20, "-", "?", "a?", "a:", "._", "-_"]


@contextmanager
def capped(seconds, megabytes=None):
    """Assert that the block stays within this CPU time and, if given, this peak memory."""
    started = time.process_time()
    if megabytes:
        tracemalloc.start()
    try:
        yield
        assert not megabytes or tracemalloc.get_traced_memory()[1] < megabytes * 1e6
    finally:
        tracemalloc.stop()
    assert time.process_time() - started < seconds


def nested(line):
    """Return YAML with ten levels of ten aliases each, which expands to billions of values."""
    return "a0: &a0 {x: 1, y: 2}\n" + "".join(
        line.format(n=n, ten=", ".join([f"*a{n - 1}"] * 10)) for n in range(1, 11)
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", nested("a{n}: &a{n} [{ten}]\n")),
        ("a.yaml", nested("a{n}: &a{n} {{<<: [{ten}]}}\n")),
        ("a.yaml", f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]"),
        ("a.yaml", "a: &a [*a]"),
        ("a.json", "[" * 100_000),
        ("a.yaml", "a: 0x" + "f" * 5000),
        ("a.toml", "a" + ".a" * 100_000 + " = 1"),
        ("a.toml", "a = {b" + '."b"' * 100_000 + " = 1}"),
        ("a.toml", "a = " + "[" * 100_000),
    ],
    ids=range(9),
)
def test_a_small_file_that_expands_hugely_is_refused_quickly(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with capped(5, 30), pytest.raises(UserError, match="Cannot read"):
        read_settings(tmp_path / name)


def test_json_written_by_python_round_trips(tmp_path):
    settings = {"env_options": {"name": "\U0001f600", "far": float("inf"), "word": "NaN"}}
    (tmp_path / "a.json").write_text(json.dumps(settings))
    assert read_settings(tmp_path / "a.json") == settings


def test_aliases_and_merges_of_a_sane_size_work(tmp_path):
    (tmp_path / "a.yaml").write_text("a: &a {x: 1}\nb: {<<: *a, y: 2}")
    assert read_settings(tmp_path / "a.yaml")["b"] == {"x": 1, "y": 2}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_files_give_settings_or_a_message(tmp_path, name, rounds=150):
    rng = random.Random(0)
    path = tmp_path / name
    for _ in range(rounds):
        text = SAMPLES[name]
        for _ in range(rng.randint(1, 3)):
            position = rng.choice(
                [index + 1 for index, character in enumerate(text) if character == " " or rng.random() < 0.1]
            )
            text = text[:position] + rng.choice(PIECES) + text[position + rng.choice((0, 0, 1, 4)) :]
        path.write_text(text, "utf-8")
        with capped(2), suppress(UserError):
            values = read_settings(path)
            if name == "space.yaml":
                checked(values, {"env": "A-v0"})
            else:
                TrainConfig.parse(values)
        with capped(2), suppress(UserError):
            parse_value(text)


def test_any_option_round_trips_through_yaml_and_json(tmp_path, rounds=100):
    rng = random.Random(0)

    def value(depth):
        kind = rng.choice((None, None, list, tuple, dict)) if depth else None
        if kind is dict:
            return {rng.choice([*SCALARS[:7], *SCALARS[10:], (1, "a")]): value(depth - 1) for _ in range(3)}
        return kind(value(depth - 1) for _ in range(rng.randint(0, 3))) if kind else rng.choice(SCALARS)

    for _ in range(rounds):
        settings = {"env_options": {"a": value(3)}}
        write_settings(tmp_path / "a.yaml", settings)
        assert repr(read_settings(tmp_path / "a.yaml")) == repr(exact.loads(exact.dumps(settings))) == repr(settings)
