import random
from collections import Counter

import pytest

from schemas.errors import ConfigError
from schemas.task_order import TaskOrder


def random_weights(rng):
    return {name: rng.choice([0.5, 1, 3]) for name in "abc"}


def assert_each_draw_once(draws):
    for name, count in Counter(name for name, _ in draws).items():
        assert sorted(draw for env, draw in draws if env == name) == list(range(count))


@pytest.mark.parametrize("seed", range(20))
def test_no_task_is_skipped_or_repeated_through_new_weights_and_rewinds(seed):
    rng = random.Random(seed)
    order, opened, settled = TaskOrder.of(None, random_weights(rng)), 0, []
    for _ in range(6):
        groups = range(opened, opened + rng.choice([0, 3, 40, 1500]))
        if rng.random() < 0.5:
            settled += map(order.draw, groups)
            opened = groups.stop
            changed = TaskOrder(order.with_weights(random_weights(rng), opened).stages)
            assert list(map(changed.draw, groups)) == list(map(order.draw, groups))
        else:
            pending = set(rng.sample(groups, len(groups) // 3))
            settled += [order.draw(group) for group in groups if group not in pending]
            opened = groups.stop + rng.randrange(100)
            event = order.rewound(opened=groups.stop, pending=pending, first_group=opened, weights=random_weights(rng))
            changed = TaskOrder(event.stages)
        order = changed

    assert_each_draw_once(settled + [order.draw(group) for group in range(opened, opened + 20_000)])


def test_new_weights_hold_from_their_first_group_and_replace_those_planned_for_later():
    planned = TaskOrder(TaskOrder.of(None, {"a": 1, "b": 1}).with_weights({"a": 1, "b": 9}, 500).stages)
    order = TaskOrder(planned.with_weights({"a": 3, "b": 1}, 100).stages)

    assert Counter(order.draw(group)[0] for group in range(100)) == {"a": 50, "b": 50}
    assert Counter(order.draw(group)[0] for group in range(100, 1100)) == {"a": 750, "b": 250}


def test_an_environment_with_other_tasks_begins_anew_and_a_new_one_begins():
    event = TaskOrder.of(None, {"a": 1, "b": 1}).rewound(
        opened=10, pending=[6, 7], first_group=30, weights={"a": 1, "b": 1, "c": 1}, restarted=["b"]
    )

    draws = [TaskOrder(event.stages).draw(group) for group in range(30, 36)]

    assert draws == [("a", 3), ("b", 0), ("c", 0), ("a", 5), ("b", 1), ("c", 1)]


def test_a_weight_that_would_never_run_is_refused():
    with pytest.raises(ConfigError, match=r"env\.b\.weight is under a thousandth"):
        TaskOrder.of(None, {"a": 1, "b": 1}).with_weights({"a": 1e4, "b": 1}, 10)
