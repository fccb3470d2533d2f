"""The errors that llm-compressor works out for each layer, and only prints."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ._ranks import Ranks


class Metrics:
    def __init__(self, host: SimpleNamespace, ranks: Ranks) -> None:
        self._host, self._ranks = host, ranks
        self._losses: list[tuple[str, float]] = []
        """Those of the modules that this rank has quantized in this step."""
        self._others: dict[str, float] = {}
        self._awq_seen: Counter[int] = Counter()

    @contextmanager
    def listening(self) -> Iterator[None]:
        host = self._host

        def set_results(logger: Any, name: str | None = None, loss: float | None = None) -> None:
            host.set_results(logger, name, loss)
            if loss is not None:
                self._losses.append((f"{(name or 'module').lower()}_loss", loss))

        def sqnr(*arguments: Any) -> Any:
            self._others["sqnr_db"] = host.compute_subgraph_sqnr(*arguments)
            return self._others["sqnr_db"]

        with (
            mock.patch.object(host.CompressionLogger, "set_results", set_results),
            mock.patch.object(host.pipeline, "compute_subgraph_sqnr", sqnr),
        ):
            yield

    def take(self) -> dict[str, float]:
        """The step's numbers. Each loss is the sum over its modules. All ranks must call it."""
        numbers: dict[str, float] = {}
        for name, loss in (row for own in self._ranks.gather(self._losses) for row in own):
            numbers[name] = numbers.get(name, 0) + loss
        for modifier in self._host.active_session().lifecycle.recipe.modifiers:
            searches = getattr(modifier, "_error_metrics", [])
            if new := searches[self._awq_seen[id(modifier)] :]:
                numbers["awq_loss"] = sum(search["best_error"] for search in new)
            self._awq_seen[id(modifier)] = len(searches)
        numbers |= self._others
        self._losses, self._others = [], {}
        return numbers
