"""Generate a small Llama checkpoint to try gguftool on. It needs no network and no torch.

    python examples/tiny_model.py tiny-llama
    gguftool convert tiny-llama -o tiny.gguf
    gguftool requant tiny.gguf --policy q4_asym64

The weights are random, so llama.cpp and transformers run it but it talks nonsense.
"""

import json
import re
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

END = "<|endoftext|>"
TEXT = """
A model is a list of tensors and a page of settings. Most of the weights sit in large matrices, and a matrix can be
stored in blocks: a scale for each group of weights, and a small whole number for each weight. Fewer bits make the file
smaller and the model faster, and they also make it a little worse. The art is to lose as little as possible.
Once upon a time there was a tiny model that knew only these few lines, and even those it had never really read.
"""


def learn_merges(count):
    """Byte-level BPE: join the commonest pair of neighbours, again and again."""
    spelling = bytes_to_unicode()
    pieces = re.findall(r" ?\w+| ?[^\s\w]+|\s", TEXT)
    words, merges = [" ".join(spelling[byte] for byte in piece.encode()) for piece in pieces], []
    while len(merges) < count and (pairs := Counter(pair for word in words for pair in pairwise(word.split()))):
        left, right = pairs.most_common(1)[0][0]
        merges.append([left, right])
        words = [f" {word} ".replace(f" {left} {right} ", f" {left}{right} ").strip() for word in words]
    return merges


def write_tokenizer(path, size):
    merges = learn_merges(size - 257)
    tokens = dict.fromkeys([END, *sorted(bytes_to_unicode().values()), *map("".join, merges)])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": END, "special": True, **flags}],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(tokens)}, "merges": merges},
    }
    path.write_text(json.dumps(tokenizer), encoding="utf-8")


def make_tiny_model(folder, layers=2, hidden=256, intermediate=512, heads=4, kv_heads=2, vocabulary=384, tied=False):
    """Write the checkpoint, the same one each time, and return its folder. Rows of 256 suit every quantized type."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    shared = hidden // heads * kv_heads
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (shared, hidden),
        "self_attn.v_proj": (shared, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (intermediate, hidden),
        "mlp.up_proj": (intermediate, hidden),
        "mlp.down_proj": (hidden, intermediate),
    }
    shapes = {"model.embed_tokens": (vocabulary, hidden), "model.norm": (hidden,)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    if not tied:
        shapes["lm_head"] = (vocabulary, hidden)
    random = np.random.default_rng(0)
    weights = {
        f"{name}.weight": (0.04 * random.standard_normal(shape, np.float32) + (len(shape) == 1)).astype(
            ml_dtypes.bfloat16
        )
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})

    write_tokenizer(folder / "tokenizer.json", vocabulary)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": tied,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "dtype": "bfloat16",
    }
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": END, "eos_token": END}
    for name, content in (("config.json", config), ("tokenizer_config.json", tokenizer_config)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    return folder


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    target = Path(sys.argv[1])
    if target.is_file() or any(target.glob("*")):
        sys.exit(f"{target} is there already. Name a new folder.")
    print(f"Wrote {make_tiny_model(target)}")
