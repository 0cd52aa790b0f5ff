"""Text for tiny models to run on, and llama.cpp's verdict on them."""

import random
import re
import string

from examples.tiny_model import TEXT
from tests.support import peers


def write_text(path, words=1500, seed=0):
    """Words that the tiny tokenizer knows, among others that it must spell out."""
    draw, known = random.Random(seed), TEXT.split()
    signs = string.ascii_letters + string.digits + ".,;:!?()-"
    chosen = (draw.choice(known) if draw.random() < 0.8 else "".join(draw.choices(signs, k=3)) for _ in range(words))
    path.write_bytes(" ".join(chosen).encode())
    return path


def needs_torch():
    peers.module("torch")
    peers.module("transformers")


def llama_scores(original, quantized, text, context=128):
    logits = text.with_name(f"{text.stem}-{original.stem}.kld")
    if not logits.exists():
        sizes = ("-c", context, "-b", context, "-t", 1)
        peers.run("llama-perplexity", "-m", original, "-f", text, *sizes, "--kl-divergence-base", logits)
    return llama_divergence(quantized, logits, context)


def llama_divergence(model, logits, context, threads=1):
    """What llama-perplexity --kl-divergence prints about a model, given the file of the original's logits."""
    arguments = ("--kl-divergence", "--kl-divergence-base", logits, "-c", context, "-b", context, "-t", threads)
    # It does not wait for its logging thread: on a busy machine, most runs on a tiny model lose their last lines.
    for _ in range(300):
        done = peers.run("llama-perplexity", "-m", model, *arguments)
        if "Same top p:" in done.stdout:
            break
    assert "Same top p:" in done.stdout, done.stderr[-3000:]
    labels = {
        "kld": r"Mean +KLD:",
        "error": r"Mean +KLD: +\S+ ±",
        "perplexity": r"Mean PPL\(Q\) +:",
        "original": r"Mean PPL\(base\) +:",
        "top": "Same top p:",
    }
    return {key: float(re.search(rf"{label} *(\S+)", done.stdout)[1]) for key, label in labels.items()}


def network_outputs(path, ids):
    """The logits, or an embedder's last hidden states, of the model as calibration runs it, a layer at a time."""
    torch = peers.module("torch")

    from gguftool.calibrate.network import Network
    from gguftool.containers.source import open_model

    network = Network(open_model(path), torch.device("cpu"))
    state = network.embed(torch.tensor([list(ids)]))
    for index in range(network.depth):
        state = network.run_layer(index, state, network.plain_product)
    outputs = network.head_inputs(state)
    return (network.logits(outputs, network.plain_product) if network.head else outputs).numpy()
