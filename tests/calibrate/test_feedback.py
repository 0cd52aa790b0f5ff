"""Error feedback, in every quantized codec."""

import numpy as np
import pytest

from gguftool import formats
from gguftool.core import Effort, Hints
from tests.support import peers
from tests.support.texts import needs_torch

CODECS = [getattr(c, "bare", c) for c in formats.CODECS.values() if c.kind == "quantized" and c.can_encode]
GRIDS = [codec for codec in CODECS if getattr(getattr(codec, "quantizer", None), "pinned", False)]


def case(rows, columns):
    """Weights, and the second moments of correlated inputs."""
    needs_torch()
    draw = np.random.default_rng(0)
    weights = draw.standard_normal((rows, columns), "f4")
    weights[0], weights[1] = 0, abs(weights[1])
    mixing = draw.standard_normal((columns, columns), "f4") / np.arange(1, columns + 1, dtype="f4")[:, None] ** 0.6
    moments = mixing.T @ mixing
    return weights, moments + np.diag(moments.diagonal() / 100)


def encoded(codec, weights, moments, threads=1, effort=Effort.NORMAL):
    import torch

    from gguftool.calibrate.feedback import encode_with_feedback
    from gguftool.calibrate.hessian import Hessian

    hessian = Hessian.of(torch.tensor(moments))
    return codec.decode(encode_with_feedback(codec, weights, hessian, effort, threads))


def cost(errors, moments):
    return (errors @ moments * errors).sum()


@pytest.mark.parametrize("codec", CODECS, ids=str)
@pytest.mark.parametrize("blocks", [1, 2])
def test_it_lowers_the_output_error_within_a_block_and_between_them(codec, blocks):
    """37 rows do not fill the kernels' lanes, and the second block is short where the type allows."""
    weights, moments = case(37, 256 + (blocks - 1) * max(64, codec.block))
    ours, plain = encoded(codec, weights, moments), codec.decode(codec.encode(weights, Hints()))
    alone = blocks == 1 and codec.block == 1  # FP8 has no feedback within a block
    share = 1.001 if alone else 0.9 if codec.block == 1 else 0.7
    assert cost(ours - weights, moments) < share * cost(plain - weights, moments)
    assert not ours[0].any()


@pytest.mark.parametrize("codec", CODECS, ids=str)
def test_a_second_round_harms_no_row(codec, monkeypatch):
    weights, moments = case(37, 768)
    twice = encoded(codec, weights, moments, effort=Effort.MAX) - weights
    monkeypatch.setattr("gguftool.calibrate.feedback._revisit", lambda *_: None)
    once = encoded(codec, weights, moments, effort=Effort.MAX) - weights
    assert all(
        cost(new[None], moments) <= 1.001 * cost(old[None], moments) for new, old in zip(twice, once, strict=True)
    )
    assert cost(twice, moments) < cost(once, moments)


@pytest.mark.parametrize("codec", GRIDS, ids=str)
@pytest.mark.parametrize("effort", [Effort.NORMAL, Effort.MAX])
def test_calibrated_grids_are_fixed_points_of_the_backends_rounding(codec, effort):
    values = encoded(codec, *case(37, 384), effort=effort)
    np.testing.assert_array_equal(codec.decode(codec.encode(values, Hints(Effort.FAST))), values)


@pytest.mark.parametrize("name", ["q4_k", "iq2_xs", "q4_0_c"])
def test_threads_change_nothing(name):
    codec, inputs = formats.CODECS[name], case(150, 512)
    np.testing.assert_array_equal(encoded(codec, *inputs, threads=3), encoded(codec, *inputs))


def test_the_factors_give_each_errors_cost():
    torch = peers.module("torch")
    peers.module("transformers")

    from gguftool.calibrate.hessian import Hessian, Unusable

    errors, moments = case(5, 608)
    found = 0
    for block in Hessian.of(torch.tensor(moments)).blocks:
        misses = errors[:, block.columns] + errors[:, : block.columns.start] @ block.shares.numpy().T
        order, shares, costs = block.turns(1)
        found += (np.square(misses[:, order] @ shares) * costs[order]).sum()
    assert found == pytest.approx(cost(errors, moments), rel=1e-4)
    solved = Hessian.of(torch.tensor(moments)).solve(torch.tensor(errors @ moments))
    np.testing.assert_allclose(solved, errors, atol=2e-3)
    with pytest.raises(Unusable, match="singular"):
        Hessian.of(torch.zeros(32, 32))
