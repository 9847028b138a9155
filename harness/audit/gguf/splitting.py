"""The names by which `tokenizer.ggml.pre` tells llama.cpp how to split a text before BPE."""

OF_GPT2 = "GPT-2's"
OF_LLAMA3 = "Llama 3's"
SINGLE_DIGITS = " with single digits"

_SHARED = {
    OF_GPT2: "gpt-2 phi-2 jina-es jina-de gigachat jina-v2-es jina-v2-de a.x-4.0 mellum modern-bert jina-v1-en "
    "jina-v2-code roberta-bpe exaone4 mpt olmo jais trillion granite-docling",
    OF_GPT2 + SINGLE_DIGITS: "starcoder refact command-r smollm codeshell exaone minerva-7b mellum2",
    OF_LLAMA3: "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2 dbrx smaug-bpe chatglm-bpe "
    "glm4 glm5",
    OF_LLAMA3 + SINGLE_DIGITS: "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open "
    "grok-2",
    "llama.cpp's fallback": "default",
}
_OTHERS = (
    "afmoe bailingmoe bailingmoe2 bloom chameleon cohere2moe deepseek-coder deepseek-llm deepseek-v3 domyn-small "
    "exaone-moe falcon flint gemma4 gpt-4o gpt3-finnish granite-embed-multi-311m granite-embed-multi-97m hunyuan-dense "
    "hy_v4 inkling2 jais-2 joyai-llm k2-horizon kanana2 kimi-k2 laguna llada-moe llama4 minicpm5 minimax-m2 mmbert "
    "nemotron-3.5-embed pixtral poro-chat qwen35 sarvam-moe seed-coder soprano spark2_5 superbpe talkie tekken "
    "tekken-num3 tiny_aya ufakzeka viking whitespace youtu zonos3"
)
RULES = {name: rule for rule, names in _SHARED.items() for name in names.split()}
RULES |= {name: f"that of {name}" for name in _OTHERS.split()}
"""For each name that llama.cpp knows, its rule in words."""
