"""The same layer on whole, unpaged sequences in plain PyTorch, and the comparison of each stage with it."""

from collections.abc import Iterator

import torch

from . import model
from .batch import Batch
from .layer import Attended, PagedLayer, Step, Written
from .model import CONV_DIM, INDEX_DIM, LATENT_DIM, STATE_LEN, VALUE_DIM
from .record import Record
from .staged import IndexKeys, Staged

QUERIES_AT_A_TIME = 256  # a dense check holds a product for every query, head and position


def _short_spans(batch: Batch) -> Iterator[tuple[int, range, slice]]:
    """The last queries come first, so that each check fits in the memory that the one before it freed."""
    for request, run, rows in batch.spans():
        for first in reversed(range(0, len(run), QUERIES_AT_A_TIME)):
            part = run[first : first + QUERIES_AT_A_TIME]
            yield request, part, slice(rows.start + first, rows.start + first + len(part))


class DenseCheck:
    def __init__(self, layer: PagedLayer, inputs: list[torch.Tensor], record: Record) -> None:
        self.layer, self.compare = layer, record.compare
        nothing = inputs[0].new_zeros(STATE_LEN, CONV_DIM)
        self.padded_inputs = [torch.cat([nothing, x]) for x in inputs]
        self.convolved = [model.convolve(x, layer.conv_weight) for x in inputs]
        self.latents = [each[:, :LATENT_DIM] for each in self.convolved]
        self.keys, self.scales = zip(*(model.quantize(each[:, LATENT_DIM:]) for each in self.convolved), strict=True)

    def check_write(self, batch: Batch, written: Written) -> None:
        layer, page_size = self.layer, self.layer.sizes.page_size
        stored_keys = layer.index_cache[:, : page_size * INDEX_DIM].unflatten(1, (page_size, INDEX_DIM))
        stored_scales = layer.index_cache[:, page_size * INDEX_DIM :].view(torch.float32)
        for request, run, rows in batch.spans():
            new = slice(run.start, run.stop)
            last_tokens = self.padded_inputs[request][run.stop : run.stop + STATE_LEN]
            slots = layer.pages.slots(request)[new]
            self.compare("convolve", written.convolved[rows], self.convolved[request][new])
            self.compare("convolve", layer.conv_pool[layer.conv_slots[request]].T, last_tokens)
            self.compare("look up new slots", written.slots[rows], slots)
            where = slots // page_size, slots % page_size
            self.compare("write latents", layer.latent_cache[where], self.latents[request][new])
            self.compare("write index keys", stored_keys[where].view(model.FP8), self.keys[request][new])
            self.compare("write index keys", stored_scales[where], self.scales[request][new])

    def check_fused(self, batch: Batch, step: Step, attended: Attended) -> None:
        for request, run, rows in _short_spans(batch):
            slots = self.layer.pages.slots(request)[: run.stop]
            # Padding, and a slot that is not the request's, get position -1.
            position_of = slots.new_full((self.layer.pages.count * self.layer.sizes.page_size + 1,), -1)
            position_of[slots] = torch.arange(run.stop, device=slots.device)
            stages = "score", "pick top k slots", "attend"
            self._check_attention(stages, request, run, rows, step, attended, position_of[attended.slots[rows]])

    def check_staged(self, batch: Batch, step: Step, index: IndexKeys, staged: Staged) -> None:
        for request, run, rows in _short_spans(batch):
            context = index.rows[request]
            self.compare("gather index keys", index.keys[context][: run.stop], self.keys[request][: run.stop])
            self.compare("gather index keys", index.scales[context][: run.stop], self.scales[request][: run.stop])
            positions = staged.positions[rows]
            slots, latents = self.layer.pages.slots(request)[positions], self.latents[request][positions]
            self.compare("look up chosen slots", staged.slots[rows], slots.masked_fill_(positions < 0, -1))
            self.compare("gather latents", staged.latents[rows], latents.masked_fill_(positions[..., None] < 0, 0))
            stages = "score gathered keys", "pick top k positions", "attend to gathered"
            self._check_attention(stages, request, run, rows, step, staged, positions)

    def _check_attention(
        self,
        stages: tuple[str, str, str],
        request: int,
        run: range,
        rows: slice,
        step: Step,
        ours: Attended | Staged,
        positions: torch.Tensor,
    ) -> None:
        score, pick, attend = stages
        q, q_scales = model.quantize(step.index_q[rows])
        self.compare("quantise queries", ours.index_q[rows], q)
        self.compare("quantise queries", ours.index_q_scales[rows], q_scales)

        position = torch.arange(run.stop, device=self.layer.device)
        later = position > position[run.start :, None]
        keys, scales = self.keys[request][: run.stop], self.scales[request][: run.stop]
        scores = model.index_scores(q, step.index_weights[rows] * q_scales, keys, scales).masked_fill(later, -torch.inf)
        self.compare(score, ours.scores[rows, : run.stop].masked_fill(later, -torch.inf), scores)

        # Near-ties may fall either way, so the choice is judged by its scores, and then taken as given.
        # Padding marks an extra last column, which is dropped.
        chosen = later.new_zeros(len(run), run.stop + 1).scatter_(1, positions % (run.stop + 1), True)[:, :-1] & ~later
        k = min(self.layer.sizes.top_k, run.stop)
        self.compare(pick, scores.masked_fill(~chosen, -torch.inf).topk(k).values, scores.topk(k).values)

        latents = self.latents[request][: run.stop].float()
        logits = step.q[rows].float() @ latents.T * LATENT_DIM**-0.5
        probs = logits.masked_fill_(~chosen[:, None], -torch.inf).softmax(-1)
        self.compare(attend, ours.output[rows], probs @ latents[:, :VALUE_DIM])
