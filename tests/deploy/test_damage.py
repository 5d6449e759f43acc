"""A real run whose files are damaged, and which then diverges."""

import pytest

from schemas.runtime.run_dir import RunDir
from tests.damaging import flip
from tests.deploy.launching import assert_whole, rollbus

SMALL = ["inference.deployment.engines_per_node=1", "packer.groups_per_step=8", "checkpoint.every=2"]


@pytest.mark.runs
def test_damaged_final_weights_are_made_again_past_a_damaged_checkpoint_and_a_divergence_stops_the_run(launch):
    first = launch("max_steps=4", *SMALL)
    assert first.wait() == 0, first.output
    run_dir = RunDir(first.out)
    (weights,) = run_dir.weights.glob("4-*/model.safetensors")
    shard, original = run_dir.checkpoint(4) / "__0_0.distcp", weights.read_bytes()
    flip(weights)
    flip(shard)

    again = launch("max_steps=4", *SMALL)

    assert again.wait() == 0, again.output
    assert f"exported again from the checkpoint: {weights} fails its checksum" in again.output
    for text in again.output, rollbus("status", again.out):
        assert f"{shard} fails its checksum; the run goes on from the checkpoint of step 2" in text
    (remade,) = run_dir.weights.glob("4-????????/model.safetensors")
    assert f"final weights: {remade.parent}" in again.output
    assert remade.read_bytes() == original
    assert_whole(again, 4)

    diverging = launch("max_steps=20", "trainer.lr=1e30", *SMALL)

    assert diverging.wait() == 2, diverging.output
    assert f"not finite after step 5. The last good checkpoint is {run_dir.checkpoint(4)}." in diverging.output
    assert "restart" not in diverging.output
