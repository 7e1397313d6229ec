"""Dictionaries that keep only their latest items."""

from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


def keep_latest(items: dict[Key, Item], key: Key, item: Item, most: int) -> None:
    """Makes `item` the last in `items`, and drops the first ones until at most `most` are left."""
    items.pop(key, None)
    items[key] = item
    while len(items) > most:
        del items[next(iter(items))]
