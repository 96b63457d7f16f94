import re
import runpy
import shlex
from pathlib import Path

import pytest

from benchmarks.__main__ import find_benchmarks
from curvrl.agents.agent import Agent
from curvrl.cli import main
from curvrl.cli.parser import Parser

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("error::RuntimeWarning")  # a skipped update
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_examples_run(page, curvrl, monkeypatch):
    if page == "deploying.md":
        for command in blocks(page, "sh")[0].splitlines():
            curvrl(command.removeprefix("curvrl ").replace("--steps 100000", "--steps 1 --workers 1"))
    learn = Agent.learn
    imitate = Agent.imitate
    names = {"__name__": "__main__"}
    # One update shows that an example works, but a replay buffer must fill first.
    few = 1500 if page in ("goals.md", "extending.md") else 1
    if page != "providers.md":
        monkeypatch.setattr(Agent, "learn", lambda self, steps, **more: learn(self, few, **more))
    monkeypatch.setattr(Agent, "imitate", lambda self, source: imitate(self, source, 400))
    monkeypatch.setattr("curvrl.agents.imitation.cloning._MOST_CHECKS", 2)
    exec("\n".join(blocks(page, "python")), names)
    if page == "providers.md":
        assert max(episode["r"] for episode in names["model"].ep_info_buffer) > 150
    if page == "deploying.md":
        exported = names["session"].run(None, {"observation": names["observation"][None]})[0][0]
        assert names["total"] < 0 and exported == pytest.approx(names["action"], abs=1e-5)
    if page == "spaces.md":
        assert names["order"] in names["shop"].action_space and names["state"][0].shape == (1, 64)
    if page == "goals.md":
        assert names["reacher"].gradient == "pathwise" and names["reacher"].policy.is_fitted
        assert names["gentle"].logger.name_to_value["train/cost_limit"] == 10
    if page == "extending.md":
        assert names["optimist"].logger.name_to_value["train/value_loss"] > 0
        assert names["balancer"].logger.name_to_value["train/termination_loss"] < 0.15  # its base rate gives 0.18
    if page == "optimizer.md":
        assert names["loss"] < 0.3 and names["scheduler"].get_last_lr()[0] > 1e-3


def test_every_command_shown_has_valid_flags(monkeypatch):
    class Parsed(Exception):
        pass

    def only_parse(self, arguments, read=Parser.read):
        raise Parsed(read(self, arguments))

    monkeypatch.setattr(Parser, "read", only_parse)
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"curvrl (?!.*\.\.\.)", line)]
    assert commands
    for command in commands:
        with pytest.raises(Parsed):
            main(command)


def test_the_reference_is_that_of_todays_docstrings():
    assert PAGES["api.md"].read_text("utf-8") == runpy.run_path(ROOT / "docs/make_api.py")["page"]()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r'(?:\]\(|<img src=")(?!http)([^)#"]*)#?([^)"]*)', PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / (name or page)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], name


def test_every_benchmark_named_is_there():
    text = "\n".join(path.read_text("utf-8") for page, path in PAGES.items() if page != "CHANGELOG.md")
    assert set(re.findall(r"python -m benchmarks ([a-z][\w-]*)", text)) == set(find_benchmarks())
    assert [file for file in re.findall(r"benchmarks/[\w/]+\.py", text) if not (ROOT / file).exists()] == []
