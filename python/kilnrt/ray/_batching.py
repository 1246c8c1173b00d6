"""Runs together the requests that arrived while the engine was busy."""

import asyncio
import contextvars
import dataclasses
from collections.abc import Callable

import numpy as np

from .._arrays import shape_fits
from .._engine import Context, Engine
from .._errors import Error, ErrorCode
from ._protocol import Tensors


def batching_obstacle(engine: Engine) -> str | None:
    """None if the graph proves that rows cannot affect each other; otherwise, what stands in the way."""
    obstacle: str | None = engine.describe()["batching"]["obstacle"]
    return obstacle


@dataclasses.dataclass(eq=False)
class _Job:
    inputs: Tensors
    rows: int
    most_rows: int  # in a batch that holds it
    kind: object  # jobs of one kind can be joined
    answer: asyncio.Future[Tensors]


class Batcher:
    """A request never waits for company, so batching adds no delay to an idle server."""

    def __init__(
        self, engine: Engine, max_batch: int, time_limit: float | None, report: Callable[[int], object]
    ) -> None:
        self.obstacle = batching_obstacle(engine)
        self.max_batch = 1 if self.obstacle else max_batch
        self.fault: Error | None = None
        self._context = Context(engine, time_limit=time_limit)
        self._profiles, self._report = engine.profiles, report
        self._waiting: list[_Job] = []
        self._worker: asyncio.Task[None] | None = None

    async def run(self, inputs: Tensors) -> Tensors:
        job = self._make_job(inputs)
        self._waiting.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work(), context=contextvars.Context())
        return await job.answer

    def _make_job(self, inputs: Tensors) -> _Job:
        answer: asyncio.Future[Tensors] = asyncio.get_running_loop().create_future()
        firsts = {array.shape[:1] for array in inputs.values()}
        # The proof holds for inputs that are not empty and have equal first sizes.
        may_join = self.max_batch > 1 and len(firsts) == 1 and all(array.size for array in inputs.values())
        for index, profile in enumerate(self._profiles if may_join else []):
            if all(shape_fits(array.shape, profile[name][0], profile[name][2]) for name, array in inputs.items()):
                most_rows = min([self.max_batch, *(high[0] for _, _, high in profile.values() if high[0] >= 0)])
                kind = index, {name: array.shape[1:] for name, array in inputs.items()}
                return _Job(inputs, firsts.pop()[0], most_rows, kind, answer)
        return _Job(inputs, 1, 1, object(), answer)  # alone; if it is misshapen, the engine says how

    def _take_batch(self) -> list[_Job]:
        batch, rest = self._waiting[:1], []
        room = batch[0].most_rows - batch[0].rows
        for job in self._waiting[1:]:
            if job.kind == batch[0].kind and job.rows <= room:
                batch.append(job)
                room -= job.rows
            else:
                rest.append(job)
        self._waiting = rest
        return batch

    async def _work(self) -> None:
        while self._waiting:
            batch = self._take_batch()
            for job, result in zip(batch, await asyncio.to_thread(self._run_batch, batch)):
                if job.answer.done():  # its client has gone
                    continue
                if isinstance(result, Exception):
                    job.answer.set_exception(result)
                else:
                    job.answer.set_result(result)
            self._report(len(batch))

    def _run_batch(self, batch: list[_Job]) -> list[Tensors | Exception]:
        try:
            if len(batch) == 1:
                return [self._context.run(batch[0].inputs)]
            outputs = self._context.run(
                {name: np.concatenate([job.inputs[name] for job in batch]) for name in batch[0].inputs}
            )
        except Exception as error:
            if isinstance(error, Error) and error.code == ErrorCode.DEVICE_FAULT:
                self.fault = error
            # One request's values may be at fault, so each gets a run of its own.
            return [error] if len(batch) == 1 else [self._run_batch([job])[0] for job in batch]
        ends = np.cumsum([job.rows for job in batch])
        return [{name: array[end - job.rows : end] for name, array in outputs.items()} for job, end in zip(batch, ends)]
