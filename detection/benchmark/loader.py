"""Batches of resized images, prepared by a few threads."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from detection.data.dataset import Sample
from detection.processing.preprocessing import Batch, Preprocessor, Resizer, make_batch
from detection.structures import Image
from detection.utils.errors import InputError
from detection.utils.machine import usable_cores
from detection.utils.threads import torch_threads_initializer

Loaded = tuple[Batch | None, dict[int, str]]
# What is loaded at a time: enough that few batches run on caches that loading has emptied.
_CHUNK_IMAGES, _CHUNK_PIXELS = 128, 24_000_000


def plan_batches(
    samples: Sequence[Sample], resizer: Preprocessor, batch_size: int
) -> list[list[int]]:
    """Groups the indices of usable images into batches by input shape, so none needs padding."""
    by_shape = defaultdict(list)
    for index, sample in enumerate(samples):
        if not sample.fault:
            by_shape[resizer.place(sample.size).canvas].append(index)
    return [
        indices[start : start + batch_size]
        for indices in by_shape.values()
        for start in range(0, len(indices), batch_size)
    ]


def load_batches(
    samples: Sequence[Sample],
    plan: Sequence[Sequence[int]],
    resizer: Preprocessor,
    workers: int,
    *,
    overlap: bool = False,
    on_image: Callable[[int, Image], None] = lambda *_: None,
) -> Iterator[Loaded]:
    """Yields for each planned batch its readable images, and the errors of the others by index.

    Args:
        workers: Threads that read and resize. 0 does that on the calling thread.
        overlap: Let them work while the caller does. Otherwise they load a chunk of batches while
            the caller waits, and are idle while it runs those, so its times are its own.
        on_image: Gets each image with its index, outside the timed stages.
    """

    def load(indices: Sequence[int]) -> Loaded:
        images, unreadable = {}, {}
        for index in indices:
            try:
                images[index] = samples[index].read()
            except InputError as error:
                unreadable[index] = str(error)
            else:
                on_image(index, images[index])
        batch = make_batch(list(images.values()), list(images), resizer) if images else None
        return batch, unreadable

    workers = min(workers, usable_cores())
    pool = ThreadPoolExecutor(max(workers, 1), "loader", torch_threads_initializer())
    try:
        if overlap and workers:
            ahead: deque[Future[Loaded]] = deque()
            for indices in plan:
                ahead.append(pool.submit(load, indices))
                if len(ahead) > 2 * workers:
                    yield ahead.popleft().result()
            yield from map(Future.result, ahead)
            return
        for chunk in _chunks(samples, plan, resizer, workers):
            loaded = deque((pool.map if workers else map)(load, chunk))
            while loaded:  # so that it holds no batch that has been run
                yield loaded.popleft()
    finally:
        pool.shutdown(cancel_futures=True)


def _chunks(
    samples: Sequence[Sample], plan: Sequence[Sequence[int]], resizer: Preprocessor, fewest: int
) -> Iterator[list[Sequence[int]]]:
    chunk, images, pixels = [], 0, 0
    most_pixels = _CHUNK_PIXELS // (1 if isinstance(resizer, Resizer) else 4)  # others give floats
    for indices in plan:
        canvas = resizer.place(samples[indices[0]].size).canvas
        chunk.append(indices)
        images += len(indices)
        pixels += len(indices) * canvas.width * canvas.height
        if len(chunk) >= fewest and (images >= _CHUNK_IMAGES or pixels >= most_pixels):
            yield chunk
            chunk, images, pixels = [], 0, 0
    yield chunk
