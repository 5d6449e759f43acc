"""A compiled layer is recomputed by the graph that first ran it."""

from functools import partial

import pytest
import torch

from consumers.trainer.modeling.compiling import compile_layer
from tests.consumers.trainer.training import accumulate_gradient, learner_for, model_for, run_config, sample, step_of


@pytest.fixture
def graphs_run(monkeypatch):
    """Compiles with a backend that notes the number of each graph as it runs."""
    made, run = [], []

    def backend(graph, inputs):
        number = len(made)
        made.append(graph)
        return lambda *args: (run.append(number), graph(*args))[1]

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    return run


def test_more_than_eight_variants_of_a_layer_stay_compiled(graphs_run):
    layer = compile_layer(lambda hidden, kind: hidden + len(kind))

    for length in range(10):
        layer(torch.ones(2), "k" * length)

    assert graphs_run == list(range(10))


def test_a_later_and_more_general_graph_does_not_take_over_an_earlier_call(graphs_run):
    layer = compile_layer(lambda a, b: a.sum() + b.sum())
    equal_sizes, other_sizes = (torch.ones(3), torch.ones(3)), (torch.ones(4), torch.ones(5))

    for inputs in (equal_sizes, other_sizes, equal_sizes):
        layer(*inputs)

    assert graphs_run == [0, 1, 0]


@pytest.mark.parametrize(("compiled", "rows"), [(False, 2), (True, 1)])
def test_a_compiled_model_keeps_to_one_layout(compiled, rows):
    config, shapes = run_config(compile=compiled, attention="sdpa"), []
    model = model_for(config)
    learner = learner_for(model, config)
    model.register_forward_pre_hook(lambda _, args, inputs: shapes.append(inputs["input_ids"].shape), with_kwargs=True)

    with torch.compiler.set_stance("force_eager"):
        accumulate_gradient(learner, step_of([sample(6, 0), sample(6, 1)]))

    assert shapes == [(rows, 12 // rows)]
