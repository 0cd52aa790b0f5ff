"""The tables, a file per family."""

from gguftool.arch.families import bert, deepseek, gemma, gpt2, gpt_oss, llama, olmo, phi, qwen

# Where several share a GGUF name, the first that claims the file is taken.
ARCHITECTURES = (
    llama.MIXTRAL,
    llama.MISTRAL,
    llama.LLAMA,
    llama.SMOLLM3,
    llama.GRANITE,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen.QWEN2_MOE,
    qwen.QWEN3_MOE,
    gemma.GEMMA2,
    gemma.GEMMA3,
    phi.PHI3,
    olmo.OLMO2,
    gpt2.GPT2,
    gpt_oss.GPT_OSS,
    deepseek.DEEPSEEK_V3,
    bert.BERT,
)
