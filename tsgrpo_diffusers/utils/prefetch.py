"""Overlapping file access with computation."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch[T, R](function: Callable[[T], R], items: Iterable[T], buffer_size: int = 1) -> Generator[Future[R]]:
    """Yield futures of `function(item)` in order, started in threads at most `buffer_size` items early."""
    with ThreadPoolExecutor(min(buffer_size, 8)) as executor:
        futures: deque[Future[R]] = deque()
        for item in items:
            futures.append(executor.submit(function, item))
            if len(futures) > buffer_size:
                yield futures.popleft()
        while futures:
            yield futures.popleft()
