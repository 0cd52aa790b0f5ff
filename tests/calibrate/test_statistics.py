"""What calibration learns from a matrix's inputs and gradients, and what a size target does with it."""

import numpy as np
import pytest

import gguftool
from examples.tiny_model import make_tiny_model
from gguftool import GGUFToolError, formats
from gguftool.containers.source import open_model
from gguftool.core import Effort, Hints, Step
from gguftool.policies import PolicyOptions
from gguftool.policies.imatrix import read_imatrix, sensitivities_for
from gguftool.policies.size_target import _corrections
from tests.calibrate.test_calibrate import changed
from tests.support import peers
from tests.support.texts import needs_torch, write_text

COLUMNS = 512


@pytest.fixture(autouse=True)
def torch():
    needs_torch()
    torch = peers.module("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield torch
    torch.set_num_threads(threads)


def weighed(rows, keep=None):
    from gguftool.calibrate.inputs import Moments

    moments = Moments(keep)
    for place, batch in enumerate(rows.split(128)):
        moments.add(batch, None, held_out=place % 4 == 3)
    return moments.covariance().weighed(0, 1)


def test_correlations_that_are_only_noise_get_no_feedback_and_no_credit(torch):
    inputs, costs = weighed(torch.randn(1024, COLUMNS))
    assert inputs.hessian() is None
    assert float(costs.sum()) == pytest.approx(1, rel=0.01)


def test_the_cost_that_is_predicted_for_feedback_holds_on_other_tokens(torch):
    from gguftool.calibrate.feedback import encode_with_feedback

    mixing = torch.randn(COLUMNS, COLUMNS) / torch.arange(1, COLUMNS + 1)[:, None] ** 0.7
    inputs, costs = weighed(torch.randn(1024, COLUMNS) @ mixing)
    weights, codec, other = (
        torch.randn(64, COLUMNS).numpy(),
        formats.by_name("q5_0"),
        torch.randn(1024, COLUMNS) @ mixing,
    )
    rounded = encode_with_feedback(codec, weights, inputs.hessian(), Effort.NORMAL, 1), codec.encode(weights, Hints())
    ours, plain = (np.square((codec.decode(parts) - weights) @ other.numpy().T).sum() for parts in rounded)
    assert float(costs.sum()) < 0.3
    assert ours / plain == pytest.approx(float(costs.sum()), rel=0.2)


def test_inputs_that_wait_on_disk_give_the_same_covariance(torch, tmp_path):
    from gguftool.calibrate.spill import on_disk

    rows = torch.randn(512, 8) @ torch.randn(8, COLUMNS)
    with on_disk(tmp_path) as keep:
        assert torch.equal(weighed(rows, keep)[1], weighed(rows)[1])
    assert not list(tmp_path.iterdir())


def test_a_token_that_attention_sinks_into_keeps_its_outputs(torch):
    from gguftool.calibrate.feedback import encode_with_feedback
    from gguftool.calibrate.inputs import Moments
    from gguftool.calibrate.pivots import PivotSearch

    mixing = torch.randn(COLUMNS, COLUMNS) / torch.arange(1, COLUMNS + 1)[:, None] ** 0.5
    moments, search, sink = Moments(), PivotSearch(), 300 * torch.randn(COLUMNS)
    for place, batch in enumerate((torch.randn(1024, COLUMNS) @ mixing).split(128)):
        batch[5] += sink
        moments.add(batch, None, held_out=place % 4 == 3)
        search.add(batch, batch.square().sum(1) / batch[6:].square().sum() / 8, held_out=place % 4 == 3)
    pivots, covariance = search.pivots(), moments.covariance()
    assert (len(pivots.fitted), len(pivots.held_out)) == (6, 2)

    def at_the_sink(inputs):
        parts = encode_with_feedback(codec, weights, inputs.hessian(), Effort.NORMAL, 1)
        return np.square((codec.decode(parts) - weights) @ sink.numpy()).sum()

    codec, weights = formats.by_name("q4_0"), torch.randn(64, COLUMNS).numpy()
    (known, costs), (unknown, _) = (covariance.weighed(0, 1, pivots=each) for each in (pivots, None))
    assert at_the_sink(known) < 0.2 * at_the_sink(unknown)
    assert float(costs.sum()) < 0.1 * search.trace


def test_a_size_target_spends_little_on_what_is_predicted_from_one_token(torch, tmp_path):
    from gguftool.calibrate.fisher import measure_fisher
    from gguftool.calibrate.network import Matrix, Network

    gguftool.convert(make_tiny_model(tmp_path / "hf"), tmp_path / "m.gguf")
    network, tokens = Network(open_model(tmp_path / "m.gguf"), torch.device("cpu")), torch.arange(100, 228).view(64, 2)
    with torch.no_grad():
        found = dict(measure_fisher(network, tokens, tokens[:0], tmp_path, lambda _: None))
    # Only through attention does the first token matter to the second.
    last, values = (found[Matrix(f"blk.1.{stem}.weight")] for stem in ("ffn_down", "attn_v"))
    assert 0 < last.first < 0.05 * last.rest
    assert values.first > 0.2 * values.rest


def test_an_expert_with_few_tokens_is_damped(torch):
    inputs, _ = weighed(torch.randn(20, COLUMNS))
    assert inputs.hessian() is not None
    assert inputs.ridge > 10


@pytest.mark.parametrize("directions", [16, 4096])
def test_feedback_across_rows_is_used_where_few_directions_of_the_output_matter(torch, directions):
    from gguftool.calibrate.rounding import _across_rows
    from gguftool.calibrate.row_feedback import RowMoments

    mixing, moments = torch.randn(directions, 512), RowMoments(512)
    for held_out in (False, True):
        moments.add(torch.randn(512, directions) @ mixing, torch.ones(512), held_out)
    if directions > 512:
        assert moments.feedback() is None
        return

    def encode(values):
        return encode.codec.encode(values, Hints())

    encode.codec, weights = formats.by_name("q4_0"), torch.randn(512, 64).numpy()
    rounded = _across_rows(encode, weights, 1, moments.feedback()[0]), encode(weights)
    ours, plain = (np.square(mixing.numpy() @ (encode.codec.decode(parts) - weights)).sum() for parts in rounded)
    assert ours < 0.4 * plain


def test_a_role_that_does_more_harm_than_predicted_gets_a_higher_cost():
    class Measured:
        def divergences(self, groups, predicted):
            return [
                4 * each if "blk.0.attn_v.weight" in group else each
                for group, each in zip(groups, predicted, strict=True)
            ]

    codec, names = formats.by_name("q4_k"), [f"blk.0.{role}.weight" for role in ("attn_v", "ffn_up", "ffn_gate")]
    factors = _corrections(Measured(), dict.fromkeys(names, Step(codec)), {name: {codec: 0.01} for name in names})
    value, up, gate = map(factors.get, names)
    assert up == gate
    assert 2 < value / up <= 4


def test_a_loud_input_counts_against_the_types_whose_inputs_llama_cpp_rounds_in_long_blocks(tmp_path):
    gguftool.convert(make_tiny_model(tmp_path / "hf"), tmp_path / "m.gguf")
    path = changed(tmp_path / "m.gguf", tmp_path / "loud.gguf", "output_norm.weight", lambda gains: gains.put(7, 50))
    imatrix = gguftool.imatrix(path, write_text(tmp_path / "text.txt", words=200), threads=1).file
    names = {"output.weight": "output.weight"}
    (head,) = sensitivities_for(read_imatrix(imatrix), open_model(path), names, PolicyOptions()).values()
    long, short, unrounded = (head.input_cost(formats.by_name(name)) for name in ("q5_k", "q5_0", "f16"))
    assert long > 4 * short > unrounded == 0


def test_the_fisher_information_in_an_imatrix_steers_a_size_target(tmp_path):
    model, name = tmp_path / "m.gguf", "blk.1.attn_q.weight"
    gguftool.convert(make_tiny_model(tmp_path / "hf"), model)
    imatrix = gguftool.imatrix(model, write_text(tmp_path / "text.txt", words=200), threads=1).file

    def bytes_with(change):
        edited = changed(imatrix, tmp_path / "edited.gguf", f"{name}.fisher_columns", change)
        (report,) = gguftool.requant(model, target_bpw=5, imatrix=edited, dry_run=True)
        return next(tensor.bytes for tensor in report.tensors if tensor.name == name)

    assert bytes_with(lambda columns: columns.fill(1e6)) > 2 * bytes_with(lambda columns: columns.fill(1e-9))
    with pytest.raises(GGUFToolError, match="holds NaN"):
        bytes_with(lambda columns: columns.put(0, np.nan))


def test_the_fisher_information_in_an_imatrix_steers_the_encoders(tmp_path):
    model, name = tmp_path / "m.gguf", "blk.1.attn_q.weight"
    gguftool.convert(make_tiny_model(tmp_path / "hf"), model)
    imatrix = gguftool.imatrix(model, write_text(tmp_path / "text.txt", words=200), threads=1).file

    def error_with(change):
        edited = changed(imatrix, tmp_path / "edited.gguf", f"{name}.fisher_columns", change)
        (report,) = gguftool.requant(model, "q4_0", tmp_path / "q.gguf", imatrix=edited, force=True)
        original, rounded = (open_model(file).tensors[name].values(0, 64) for file in (model, report.files[0]))
        return np.square(original - rounded)[:, 7].sum()

    assert error_with(lambda columns: columns.put(7, 1e9)) < 0.3 * error_with(lambda columns: columns.fill(0))
