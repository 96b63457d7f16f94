"""Adapters for PettingZoo's environments of several agents. None of them imports PettingZoo."""
