"""Measuring an array of weights once. A JAX array never changes, so neither does the result."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax

T = TypeVar("T")


class once_for_each_array(Generic[T]):
    """A decorator. It keeps each result for as long as its array lives."""

    def __init__(self, measure: Callable[[Any], T]) -> None:
        self._measure = measure
        self._by_id: dict[int, T] = {}

    def __call__(self, array: Any) -> T:
        if id(array) in self._by_id:
            return self._by_id[id(array)]
        result = self._measure(array)
        self.remember(array, result)
        return result

    def remember(self, array: Any, result: T) -> None:
        if isinstance(array, jax.Array):
            self._by_id[id(array)] = result
            weakref.finalize(array, self._by_id.pop, id(array), None)
