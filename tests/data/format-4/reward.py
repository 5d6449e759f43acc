"""The rewards of this run."""


def below(completion, task):
    return float(completion[:1] < "5")


def above(completion, task):
    return float(completion[:1] >= "5")
