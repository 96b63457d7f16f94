import re
import shlex
from pathlib import Path

import pytest

from curvrl.agents.agent import Agent
from curvrl.cli import main
from curvrl.cli.parser import Parser

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("error::RuntimeWarning")  # a skipped update
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_the_python_examples_run(page, curvrl, monkeypatch):
    if page == "experiments.md":
        curvrl("train --env CartPole-v1 --n-steps 2 --steps 1 --workers 1 --out runs/cartpole")
    learn, names = Agent.learn, {"__name__": "__main__"}
    if page != "providers.md":  # one update shows that the others work
        monkeypatch.setattr(Agent, "learn", lambda self, steps, **more: learn(self, 1, **more))
    exec("\n".join(blocks(page, "python")), names)
    if page == "providers.md":
        assert max(episode["r"] for episode in names["model"].ep_info_buffer) > 150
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


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    links = re.findall(r'(?:\]\(|<img src=")(?!http)([^)#"]+)', PAGES[page].read_text("utf-8"))
    assert [link for link in links if not (PAGES[page].parent / link).exists()] == []
