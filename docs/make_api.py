"""Writes api.md from the docstrings of the public names: python docs/make_api.py"""

import importlib
import inspect
from pathlib import Path

from curvrl.agents.agent import Agent
from curvrl.agents.recipe.settings import Recipe

MODULES = ("agents", "agents.algorithms", "envs", "providers", "curvature", "optim", "runs.policy", "tasks", "linalg")
METHODS = (
    *(
        "learn",
        "imitate",
        "add_transitions",
        "learn_offline",
        "predict",
        "save",
        "load",
        "save_replay_buffer",
        "load_replay_buffer",
        "export",
    ),
    *("get_env", "set_parameters", "state_dict", "load_state_dict"),
)


def call(name, thing):
    """The signature without its types, and without any default that is too long to read."""
    parts = []
    for parameter in inspect.signature(thing).parameters.values() if callable(thing) else ():
        if parameter.name not in ("self", "cls") and not parameter.name.startswith("_"):
            is_short = isinstance(parameter.default, str | int | float | None) or parameter.default is parameter.empty
            parts.append(parameter.replace(annotation=parameter.empty, default=parameter.default if is_short else ...))
    return f"{name}{inspect.Signature(parts)}".replace("Ellipsis", "...") if callable(thing) else name


def entry(name, thing, text=None):
    summary, _, rest = inspect.cleandoc(text or thing.__doc__ or "").partition("\n\n")
    rest = f"\n\n```text\n{rest}\n```" if rest else ""
    return f"**`{name}`**\n\n{summary}{rest}".rstrip() + "\n"


def agents(module):
    yield from (entry(name, getattr(module, name)) for name in module.__all__)
    yield entry(call("TRPO", Agent), Agent)
    for name in (*METHODS, "recipe", "collection"):
        yield entry(call(f"model.{name}", getattr(Agent, name)), getattr(Agent, name))
    fields = Recipe.model_fields
    shown = {
        name: f"`{field.default}`" for name, field in fields.items() if isinstance(field.default, str | int | float)
    }
    rows = (f"| `{name}` | {shown.get(name, '')} | {field.description} |\n" for name, field in fields.items())
    yield "| Setting | Default | |\n| --- | --- | --- |\n" + "".join(rows)


def page():
    parts = ["# Reference\n\nThe public names. `python docs/make_api.py` makes this page from their docstrings.\n"]
    for name in MODULES:
        module = importlib.import_module(f"curvrl.{name}")
        things = {public: getattr(module, public) for public in module.__all__}
        entries = (
            agents(module)
            if name == "agents"
            else (entry(call(public, thing), thing) for public, thing in things.items())
        )
        parts += [f"## curvrl.{name}\n", *entries]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page(), "utf-8")
