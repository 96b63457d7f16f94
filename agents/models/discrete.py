"""The discrete and binary actions of any space as one table, with a row for each action and a column for each value."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from curvrl.envs.pool.spaces import ActionParts


class DiscreteTable(nn.Module):
    """Gathers Q values, logits and masks into `(..., actions, values)`. A binary action has the values 0 and 1.

    Attributes:
        count: the number of discrete and binary actions.
        size: the number of all their values, which is that of a Q network's outputs.
    """

    exists: Tensor
    q_columns: Tensor
    logit_columns: Tensor
    mask_columns: Tensor

    def __init__(self, parts: ActionParts) -> None:
        super().__init__()
        counts = np.array([*parts.counts, *[2] * parts.n_binary], int)
        self.count = len(counts)
        self.size = int(counts.sum())
        self._n_continuous = parts.n_continuous
        self._n_logits = parts.n_logits + parts.n_binary
        values = np.arange(counts.max(initial=1))
        exists = values < counts[:, None]
        q_columns = ((counts.cumsum() - counts)[:, None] + values) * exists

        binary = slice(len(parts.counts), None)
        bits = np.arange(parts.n_binary)
        logit_columns = q_columns.copy()
        mask_columns = q_columns + parts.n_continuous
        if parts.n_binary:  # its value 0 takes an appended column: a logit of 0, or a mask of True
            logit_columns[binary, 0] = self._n_logits
            logit_columns[binary, 1] = parts.n_logits + bits
            mask_columns[binary, 0] = parts.outputs if parts.counts else parts.outputs + bits
            mask_columns[binary, 1] = parts.n_continuous + parts.n_logits + bits
        tables = {
            "exists": exists,
            "q_columns": q_columns,
            "logit_columns": logit_columns,
            "mask_columns": mask_columns,
        }
        for name, table in tables.items():
            self.register_buffer(name, torch.as_tensor(table), persistent=False)

    def q(self, outputs: Tensor) -> Tensor:
        """From a Q network's `(..., size)` outputs. The entries that are no values are arbitrary."""
        return outputs.unsqueeze(-2) if self.count == 1 else outputs[..., self.q_columns]

    def legal(self, masks: Tensor | None) -> Tensor:
        """From the masks of `ActionParts.masks`. Without any, the result has no leading axes."""
        if masks is None:
            return self.exists
        return functional.pad(masks, (0, 1), value=True)[..., self.mask_columns] & self.exists

    def logits(self, actor_outputs: Tensor) -> Tensor:
        """From the actor's outputs, which end with the logits. The entries that are no values are very low."""
        logits = functional.pad(actor_outputs[..., -self._n_logits :], (0, 1))[..., self.logit_columns]
        return logits.masked_fill(~self.exists, -1e9)

    def chosen(self, table: Tensor, actions: Tensor) -> Tensor:
        """The `(..., actions)` entries at the values of `actions`, which are rows as the replay buffer stores them."""
        return table.gather(-1, actions[..., self._n_continuous :, None].long()).squeeze(-1)


def restricted(table: Tensor, legal: Tensor) -> Tensor:
    return table.masked_fill(~legal, -math.inf)
