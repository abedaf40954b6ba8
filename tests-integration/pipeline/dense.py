"""The same layer on whole, unpaged sequences in plain PyTorch, and the comparison of each stage with it."""

import torch

from . import model
from .batch import Batch
from .layer import Attended, IndexKeys, PagedLayer, Written
from .model import CONV_DIM, INDEX_DIM, LATENT_DIM, STATE_LEN, VALUE_DIM, Queries
from .record import Record


class DenseCheck:
    def __init__(self, layer: PagedLayer, inputs: list[torch.Tensor], record: Record) -> None:
        self.layer, self.compare = layer, record.compare
        nothing = inputs[0].new_zeros(STATE_LEN, CONV_DIM)
        self.padded_inputs = [torch.cat([nothing, x]) for x in inputs]
        self.convolved = [model.convolve(x, layer.conv_weight) for x in inputs]
        self.latents = [each[:, :LATENT_DIM] for each in self.convolved]
        self.keys, self.scales = zip(*(model.quantize(each[:, LATENT_DIM:]) for each in self.convolved), strict=True)
        page_size = layer.sizes.page_size
        offsets = torch.arange(page_size, device=layer.device)
        self.slots = [(pages[:, None] * page_size + offsets).flatten() for pages in layer.page_table]

    def check_write(self, batch: Batch, written: Written) -> None:
        layer, page_size = self.layer, self.layer.sizes.page_size
        stored_keys = layer.index_cache[:, : page_size * INDEX_DIM].unflatten(1, (page_size, INDEX_DIM))
        stored_scales = layer.index_cache[:, page_size * INDEX_DIM :].view(torch.float32)
        for request, run, rows in batch.spans():
            new = slice(run.start, run.stop)
            last_tokens = self.padded_inputs[request][run.stop : run.stop + STATE_LEN]
            self.compare("convolve", written.convolved[rows], self.convolved[request][new])
            self.compare("convolve", layer.conv_pool[layer.conv_slots[request]].T, last_tokens)
            self.compare("look up new slots", written.slots[rows], self.slots[request][new])
            where = self.slots[request][new] // page_size, self.slots[request][new] % page_size
            self.compare("write latents", layer.latent_cache[where], self.latents[request][new])
            self.compare("write index keys", stored_keys[where].view(model.FP8), self.keys[request][new])
            self.compare("write index keys", stored_scales[where], self.scales[request][new])

    def check_index_keys(self, batch: Batch, index: IndexKeys) -> None:
        for request, run, _ in batch.spans():
            self.compare("gather index keys", index.keys[index.rows[request]], self.keys[request][: run.stop])
            self.compare("gather index keys", index.scales[index.rows[request]], self.scales[request][: run.stop])

    def check_attention(self, batch: Batch, queries: Queries, attended: Attended) -> None:
        q, q_scales = model.quantize(queries.indexer)
        self.compare("quantise queries", attended.index_q, q)
        self.compare("quantise queries", attended.index_q_scales, q_scales)
        weights = queries.index_weights * q_scales
        for request, run, rows in batch.spans():
            ours = Attended(*(part[rows] for part in attended))
            position = torch.arange(run.stop, device=self.layer.device)
            later = position > position[run.start :, None]
            keys, scales = self.keys[request][: run.stop], self.scales[request][: run.stop]
            scores = model.index_scores(q[rows], weights[rows], keys, scales).masked_fill(later, -torch.inf)
            self.compare("score", ours.scores[:, : run.stop], scores)

            # Near-ties may fall either way, so the choice is judged by its scores, and then taken as given.
            # Padding marks an extra last column, which is dropped.
            chosen = later.new_zeros(len(run), run.stop + 1).scatter_(1, ours.positions % (run.stop + 1), True)[:, :-1]
            k = min(self.layer.sizes.top_k, run.stop)
            self.compare("pick top k", scores.masked_fill(~chosen, -torch.inf).topk(k).values, scores.topk(k).values)

            padding, latents = ours.positions < 0, self.latents[request][: run.stop]
            self.compare(
                "look up chosen slots", ours.slots, self.slots[request][ours.positions].masked_fill(padding, -1)
            )
            self.compare("gather latents", ours.latents, latents[ours.positions].masked_fill_(padding[..., None], 0))
            logits = queries.attention[rows].float() @ latents.float().T * LATENT_DIM**-0.5
            probs = logits.masked_fill_(~chosen[:, None], -torch.inf).softmax(-1)
            self.compare("attend", ours.output, probs @ latents[:, :VALUE_DIM].float())
