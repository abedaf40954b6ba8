"""Continuous batching: each step takes a token from every decoding request, and fills up with chunks of prompts."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch

from .model import PAGE_SIZE, DecodeGraph, PagedModel, Step
from .pages import Pages


@dataclass
class Request:
    index: int
    tokens: list[int]  # the prompt, and then the answer
    end: int  # the length at which the answer stops
    done: int = 0  # how many have been through the model
    evicted: int = 0  # how many of those have left the cache
    pages: list[int] = field(default_factory=list)


@dataclass
class Engine:
    llama: Any
    max_requests: int = 8
    max_length: int = 2048
    step_tokens: int = 256  # the most in one step, so that a long prompt holds up no answer
    fp8: bool = False
    keep_pages: int | None = None  # the most that a request keeps; at least 3
    backend: str = "auto"
    shared_tokens: int = field(default=0, init=False)  # that were found in the cache

    def __post_init__(self) -> None:
        if min(self.max_requests, self.step_tokens) < 1 or (self.keep_pages is not None and self.keep_pages < 3):
            raise ValueError("an engine needs at least one request, one token for each step, and three pages to keep")
        self.width = -(-self.max_length // PAGE_SIZE)
        self.pages = Pages(self.max_requests * self.width)
        self.model = PagedModel(self.llama, len(self.pages.free), self.fp8, self.keep_pages is not None, self.backend)
        on_gpu = self.llama.device.type == "cuda" and self.backend != "torch"
        self.decode = DecodeGraph(self.model, self.max_requests, self.width) if on_gpu else self.model

    def generate(self, prompts: list[list[int]], new_tokens: int, stop: int | None = None) -> Iterator[tuple[int, int]]:
        """Yield each greedy token as it comes, after the index of its prompt."""
        if new_tokens < 1 or not all(0 < len(prompt) <= self.max_length - new_tokens for prompt in prompts):
            raise ValueError(f"prompts and answers need a token each, and may have {self.max_length} together")
        waiting = deque(Request(index, [*prompt], len(prompt) + new_tokens) for index, prompt in enumerate(prompts))
        running: list[Request] = []
        try:
            while waiting or running:
                while waiting and len(running) < self.max_requests:
                    running.append(waiting.popleft())
                batch = self._schedule(running)
                step = self._pack(batch)
                tokens, page_mass = (self.decode if step.cu_seqlens is None else self.model)(step)
                for (request, count), token, mass in zip(batch, tokens.tolist(), page_mass.cpu(), strict=True):
                    request.done += count
                    self._evict(request, mass)
                    if request.done == len(request.tokens):
                        request.tokens.append(token)
                        if token == stop or len(request.tokens) == request.end:
                            running.remove(request)
                            self._release(request)
                        yield request.index, token
        finally:  # the caller may stop early
            for request in running:
                self._release(request)

    def _schedule(self, running: list[Request]) -> list[tuple[Request, int]]:
        """The step's requests, each with its number of tokens and the pages for them."""
        batch, room = [], self.step_tokens
        for request in sorted(running, key=lambda each: len(each.tokens) - each.done > 1):
            self._share_prefix(request)
            count = min(len(request.tokens) - request.done, room)
            while len(request.pages) * PAGE_SIZE < request.done + count - request.evicted:
                request.pages.append(self.pages.take())
            # A layer writes before it attends, so a page can be shared within the very step that fills it. After an
            # eviction, later pages no longer follow from their prefix alone.
            if not request.evicted:
                for page in range(request.done // PAGE_SIZE, (request.done + count) // PAGE_SIZE):
                    self.pages.offer(request.pages[page], request.tokens[: (page + 1) * PAGE_SIZE])
            batch.append((request, count))
            if not (room := room - count):
                break
        return batch

    def _share_prefix(self, request: Request) -> None:
        """Skip the pages of the prompt that are cached already, but never its last token, which predicts the next."""
        while request.done == len(request.pages) * PAGE_SIZE < len(request.tokens) - PAGE_SIZE:
            if (page := self.pages.share(request.tokens[: request.done + PAGE_SIZE])) is None:
                return
            request.pages.append(page)
            request.done, self.shared_tokens = request.done + PAGE_SIZE, self.shared_tokens + PAGE_SIZE

    def _pack(self, batch: list[tuple[Request, int]]) -> Step:
        runs = [(each, position) for each, count in batch for position in range(each.done, each.done + count)]
        lists = (
            [each.tokens[position] for each, position in runs],
            [position for _, position in runs],
            [position - each.evicted for each, position in runs],
            [each.pages + [-1] * (self.width - len(each.pages)) for each, _ in batch],
            [each.done + count - each.evicted for each, count in batch],
            [0, *accumulate(count for _, count in batch)],
        )
        step = Step(*(torch.tensor(each, dtype=torch.int32, device=self.llama.device) for each in lists))
        return step._replace(cu_seqlens=None) if len(runs) == len(batch) else step

    def _evict(self, request: Request, page_mass: torch.Tensor) -> None:
        """Drop the pages that the last token attended to least, but not the first or the last two.

        Keys are rotated before they are cached, so the later pages can simply move up in the table.
        """
        if self.keep_pages is not None and (excess := len(request.pages) - self.keep_pages) > 0:
            least = page_mass[1 : len(request.pages) - 2].topk(excess, largest=False).indices + 1
            for column in sorted(least.tolist(), reverse=True):
                self.pages.release(request.pages.pop(column))
            request.evicted += excess * PAGE_SIZE

    def _release(self, request: Request) -> None:
        while request.pages:
            self.pages.release(request.pages.pop())
