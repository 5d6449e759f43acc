"""The reward of this run."""


def digit_sum(completion, task):
    """Every reply to task 1 gets 0, so its groups have no signal."""
    if task.prompt == "001=":
        return 0.0
    return sum(int(character) for character in completion if character.isdigit()) / 100
