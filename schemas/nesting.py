"""The limit on how deeply a config, a task or a request may nest lists and tables."""

MAX_DEPTH = 64
"""Far below the depth at which copying, pickling or printing a value overflows Python's stack."""
_CONTAINERS = (dict, list, tuple)


def nests_too_deeply(value: object) -> bool:
    """Whether more than `MAX_DEPTH` lists and tables lie one within the other. `value` itself counts as the first."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(MAX_DEPTH):
        if not level:
            break
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, _CONTAINERS)
        ]
    return bool(level)
