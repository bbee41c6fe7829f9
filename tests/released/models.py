"""A tiny model of each family. No library writes these files, so their bytes are the same everywhere.

A stored batch output names its model by a hash of the files. Add models, but never change one.
"""

import hashlib
import json
import math

import numpy as np

WIDTH, MLP_WIDTH, HEADS, KV_HEADS, LAYERS, CONTEXT = 48, 88, 4, 2, 2, 512
VOCABULARY_SIZE = 288
END = 2  # the token that ends a reply, in both tokenizers


def rope(kind, theta=500.0, **parameters):
    return {"rope_theta": theta, "rope_scaling": {"rope_type": kind, "factor": 4.0, **parameters}}


WINDOW = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = WINDOW | {"query_pre_attn_scalar": 17, "tie_word_embeddings": True}
GEMMA3 = GEMMA | rope("linear", 9000.0) | {"rope_local_base_freq": 100.0}
LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=128)

# name: (model_type, the weights' type, what its config adds)
MODELS = {
    "llama": ("llama", "F32", {}),
    "llama-3": ("llama", "BF16", LLAMA3 | {"tie_word_embeddings": True}),
    "llama-biased": ("llama", "F16", rope("linear") | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", "BF16", {"sliding_window": 20}),
    "ministral": ("ministral", "F16", WINDOW),
    "qwen2": ("qwen2", "BF16", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", "F32", rope("yarn", original_max_position_embeddings=128)),
    "gemma2": ("gemma2", "F32", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3", "BF16", GEMMA3),
    "gemma3_text": ("gemma3_text", "F32", GEMMA3 | {"attention_bias": True}),
    "gpt2": ("gpt2", "F32", {"tie_word_embeddings": True}),
}
SENTENCEPIECE_MODELS = ("llama", "mistral", "gemma2")

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if enable_thinking }}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
MERGES = "_+t h+e _t+he a+t _+c _c+at _+s _s+at o+n _+on i+n e+r _+a n+d _a+nd a+b c+d ab+cd o+r e+s"


def byte_token(character):
    """In both tokenizers, the 256 bytes follow the special tokens."""
    return len(SPECIAL) + ord(character)


def write_model(name, folder):
    family, dtype, additions = MODELS[name]
    config = _config(family) | additions
    shapes = dict(_gpt2_shapes() if family == "gpt2" else _llama_shapes(family, config))
    if family == "gemma3":  # the multimodal kind nests its language model
        config = {"model_type": family, "text_config": config | {"model_type": "gemma3_text"}}
        shapes = {f"language_model.{tensor}": shape for tensor, shape in shapes.items()}
    files = {
        "config.json": config,
        "tokenizer.json": _tokenizer(is_sentencepiece=name in SENTENCEPIECE_MODELS),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": SPECIAL[END],
            "chat_template": TEMPLATE,
        },
    }
    folder.mkdir()
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    (folder / "model.safetensors").write_bytes(_safetensors(name, shapes, dtype))


def _config(family):
    config = {"model_type": family, "vocab_size": VOCABULARY_SIZE, "bos_token_id": 0, "eos_token_id": END}
    if family == "gpt2":
        return config | {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": CONTEXT}
    return config | {
        "hidden_size": WIDTH,
        "intermediate_size": MLP_WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": CONTEXT,
        **({} if family == "qwen2" else {"head_dim": 24}),
    }


def _llama_shapes(family, config):
    head = config.get("head_dim", WIDTH // HEADS)
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or family == "qwen2"
    matrices = {
        "self_attn.q_proj": (HEADS * head, WIDTH, qkv_bias),
        "self_attn.k_proj": (KV_HEADS * head, WIDTH, qkv_bias),
        "self_attn.v_proj": (KV_HEADS * head, WIDTH, qkv_bias),
        "self_attn.o_proj": (WIDTH, HEADS * head, attention_bias),
        "mlp.gate_proj": (MLP_WIDTH, WIDTH, mlp_bias),
        "mlp.up_proj": (MLP_WIDTH, WIDTH, mlp_bias),
        "mlp.down_proj": (WIDTH, MLP_WIDTH, mlp_bias),
    }
    norms = {"input_layernorm": WIDTH, "post_attention_layernorm": WIDTH}
    if family.startswith("gemma"):
        norms |= {"pre_feedforward_layernorm": WIDTH, "post_feedforward_layernorm": WIDTH}
    if family.startswith(("gemma3", "qwen3")):
        norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}

    yield "model.embed_tokens.weight", (VOCABULARY_SIZE, WIDTH)
    yield "model.norm.weight", (WIDTH,)
    if not config.get("tie_word_embeddings"):
        yield "lm_head.weight", (VOCABULARY_SIZE, WIDTH)
    for layer in range(LAYERS):
        for name, width in norms.items():
            yield f"model.layers.{layer}.{name}.weight", (width,)
        for name, (outputs, inputs, has_bias) in matrices.items():
            yield f"model.layers.{layer}.{name}.weight", (outputs, inputs)
            if has_bias:
                yield f"model.layers.{layer}.{name}.bias", (outputs,)


def _gpt2_shapes():
    block = {
        "ln_1": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,),
        "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }
    modules = {f"h.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in block.items()}
    yield "transformer.wte.weight", (VOCABULARY_SIZE, WIDTH)
    yield "transformer.wpe.weight", (CONTEXT, WIDTH)
    for name, shape in (modules | {"ln_f": (WIDTH,)}).items():
        yield f"transformer.{name}.weight", shape
        yield f"transformer.{name}.bias", shape[-1:]


def _safetensors(model, shapes, dtype):
    header, data = {}, b""
    for name, shape in shapes.items():
        noise = hashlib.shake_128(f"{model}/{name}".encode()).digest(2 * math.prod(shape))
        values = np.frombuffer(noise, "<i2").astype("<f4") / 2**17  # from -1/4 to 1/4, with no rounding
        if len(shape) == 1 and name.endswith("weight") and not model.startswith("gemma"):
            values += 1  # a norm's scale, to which Gemma adds the 1 itself
        stored = {"F32": values, "F16": values.astype("<f2"), "BF16": values.view("<u2")[1::2]}[dtype]
        offsets = [len(data), len(data) + stored.nbytes]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        data += stored.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text + data


def _tokenizer(is_sentencepiece):
    """Llama 2's kind, with byte fallback and an automatic BOS, or GPT-2's, with a character for each byte."""
    if is_sentencepiece:
        space, alphabet = "▁", [f"<0x{byte:02X}>" for byte in range(256)]
        merges = [pair.replace("_", space).split("+") for pair in MERGES.split()[:10]]
        bos, text = {"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
        steps = {
            "pre_tokenizer": {"type": "Metaspace", "replacement": space, "prepend_scheme": "first"},
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [bos, text],
                "pair": [bos, text],
                "special_tokens": {"bos": {"id": "bos", "ids": [0], "tokens": SPECIAL[:1]}},
            },
            "decoder": {
                "type": "Sequence",
                "decoders": [
                    {"type": "Replace", "pattern": {"String": space}, "content": " "},
                    {"type": "ByteFallback"},
                    {"type": "Fuse"},
                    {"type": "Strip", "content": " ", "start": 1, "stop": 0},
                ],
            },
        }
    else:
        shifted = [*range(33), *range(127, 161), 173]  # the bytes that do not print
        space, alphabet = "Ġ", [chr(256 + shifted.index(b) if b in shifted else b) for b in range(256)]
        merges = [pair.replace("_", space).split("+") for pair in MERGES.split()]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
        steps = {"pre_tokenizer": byte_level, "decoder": byte_level}

    pieces = [piece for left, right in merges for piece in (left, right, left + right)]
    vocab = {
        name: token for token, name in enumerate(dict.fromkeys([*SPECIAL, *alphabet, *pieces, *MARKERS]))
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": vocab[name], "content": name, "special": name in SPECIAL} for name in SPECIAL + MARKERS]
    return steps | {
        "version": "1.0",
        "added_tokens": [token | flags for token in added],
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": is_sentencepiece},
    }
