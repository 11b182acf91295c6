"""An objective that samples its own batches, and scores each row by the others of its group."""

import numpy as np

import entrenar as en
from entrenar.data.batches import TokenBatch


class Rollouts(en.training.Objective):
    """Rows 2n and 2n + 1 are a group. Of its two sampled answers, the one with the higher ids is made likelier."""

    def groups(self, dataset, rows):
        return rows // 2

    def batches(self, model, loader, rows):
        def answered(row):
            prompt = loader.dataset[row][0].tolist()
            ids = [*prompt, *model.generate_ids(prompt, 3, temperature=1, seed=1000 * self.step + row), 5]
            return np.array(ids), np.arange(len(ids)) >= len(prompt)

        parts = [sorted(batch.rows) for batch in super().batches(model, loader, rows)]
        return [TokenBatch.pack([answered(row) for row in part], part) for part in parts]

    def compute_loss(self, model, batch):
        assert (batch.rows[0::2] + 1 == batch.rows[1::2]).all() and len(batch.rows) % 2 == 0, batch.rows
        rewards = batch.sequence_sums(en.Tensor(np.float32(batch.labels))).numpy().reshape(-1, 2)
        advantages = en.Tensor(np.sign(rewards - rewards[:, ::-1]).ravel())
        total = -(batch.sequence_sums(model.token_logprobs(batch)) * advantages).sum()
        return total, len(batch.rows), {"reward": rewards.ravel()}
