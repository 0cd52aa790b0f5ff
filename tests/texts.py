"""Text for tiny models to run on, and llama.cpp's verdict on them."""

import random
import re
import string

from examples.tiny_model import TEXT
from tests import peers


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
    """What llama-perplexity --kl-divergence prints: the mean divergence, both perplexities and the top-token share."""
    logits = text.with_name(f"{text.stem}-{original.stem}.kld")
    common = ("-c", context, "-b", context, "-t", 1, "--kl-divergence-base", logits)
    if not logits.exists():
        peers.run("llama-perplexity", "-m", original, "-f", text, *common)
    printed = peers.run("llama-perplexity", "-m", quantized, "--kl-divergence", *common).stdout
    labels = {"kld": r"Mean +KLD", "perplexity": r"Mean PPL\(Q\)", "original": r"Mean PPL\(base\)", "top": "Same top p"}
    return {key: float(re.search(rf"{label} *: *(\S+)", printed)[1]) for key, label in labels.items()}
