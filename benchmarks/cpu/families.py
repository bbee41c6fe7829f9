"""A mixture of experts beside the memory's bandwidth and transformers, and the cost of the delta rule."""

from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks.cpu import engine, roofline
from benchmarks.rounds import Figures, alternate, seconds
from benchmarks.workloads import WORKLOADS
from harness.synthetic import integers, vocabulary_of
from sameseed.core.settings import Settings
from sameseed.kernels.interface import KernelCalls
from sameseed.kernels.operands import NONE, StateMoves
from sameseed.workers.engine import Engine
from sameseed.workers.kernel_choice import choose_kernels
from sameseed.workers.model.blocks.delta_net import DeltaNet
from sameseed.workers.model.blocks.experts import Experts
from sameseed.workers.model.decoder import Decoder
from sameseed.workers.model.loader import load_decoder
from sameseed.workers.model.quantizing import QuantizingWeights
from sameseed.workers.model.spec import DeltaSpec, LayerSpec, ModelSpec, Rope
from sameseed.workers.model.weights import RandomWeights
from sameseed.workers.running.sizing import choose_sizes

_DELTA = LayerSpec(delta=DeltaSpec(key_heads=16, value_heads=16, key_size=128, value_size=128))
QWEN3_5_SMALLEST = ModelSpec(
    logits=20_000,  # a prompt uses the head only once
    width=1024,
    mlp_width=3584,
    heads=8,
    kv_heads=2,
    head_size=256,
    layers=(_DELTA, _DELTA, _DELTA, LayerSpec(Rope(tuple(1e7 ** (-pair / 32) for pair in range(32))))) * 6,
    norm_eps=1e-6,
    attention_scale=256**-0.5,
    tied=True,
    head_norms=True,
    attention_gate=True,
)


def experts(loaded: Engine, model: str, rounds: int) -> dict[str, Figures]:
    theirs = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    reading, size = roofline.limits()["the machine: reading"], active_bytes(loaded.decoder)
    contenders = {
        "engine alone": partial(engine.run_workloads, loaded, ["single", "batch"]),
        "the bandwidth's limit": lambda: {"single, tokens/s": reading.measure()["GB/s"] * 1e9 / size},
        "transformers": partial(_batch_in_transformers, theirs),
    }
    return alternate(contenders, rounds)


def active_bytes(decoder: Decoder) -> float:
    """Of the weights that one token reads."""
    idle = sum(
        matrix.nbytes * (1 - part.spec.chosen / part.spec.count)
        for part in decoder.layer_parts
        if isinstance(part, Experts)
        for matrix in (*part.up.parts, *part.down.parts)
    )
    return sum(matrix.nbytes for matrix in (*decoder.layer_matrices, decoder.head.matrix)) - idle


def _batch_in_transformers(model: torch.nn.Module) -> Figures:
    workload = WORKLOADS["batch"]
    prompts = torch.tensor([workload.prompt() for _ in range(workload.clients)])
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), workload.reply_tokens)
    sampling = {name: workload.sampling[name] for name in ("temperature", "top_p", "top_k")}
    time = seconds(partial(model.generate, prompts, do_sample=True, **lengths, **sampling))
    return {"batch, tokens/s": workload.clients * workload.reply_tokens / time}


def recurrence(rounds: int) -> dict[str, Figures]:
    """`prefill` on random weights in the shape of Qwen3.5-0.8B, and its calls of the delta rule alone."""
    random = RandomWeights(torch.bfloat16)
    kinds = {"bfloat16 weights": random, "quantize: int8": QuantizingWeights(random, 8)}
    contenders = {}
    for name, weights in kinds.items():
        kernels = choose_kernels(Settings(), integer_coded=weights is not random)
        decoder = load_decoder(QWEN3_5_SMALLEST, weights, kernels, context=2048)
        sizes = choose_sizes(Settings(max_slots=1), decoder, context=2048)
        contenders[name] = partial(
            _share_of_the_rule, Engine(decoder, vocabulary_of(decoder.spec.logits), sizes)
        )
    return alternate(contenders, rounds)


def _share_of_the_rule(loaded: Engine) -> Figures:
    whole, tokens = engine.run_workload(loaded, "prefill")["prefill, ms"], loaded.sizes.step_tokens
    step = _rule_in_each_layer(loaded.decoder, tokens)
    own = 1000 * sum(seconds(step) for _ in range(WORKLOADS["prefill"].prompt_tokens // tokens))
    return {"prefill, ms": whole, "convolution and recurrence, ms": own, "their share, %": 100 * own / whole}


def _rule_in_each_layer(decoder: Decoder, tokens: int) -> KernelCalls:
    k, a = decoder.kernels, decoder.new_activations(tokens)
    moves = StateMoves(
        *(integers(each, k.device) for each in ([0, tokens], [NONE], [NONE] * (tokens - 1) + [0]))
    )
    mixers = [layer.mixer for layer in decoder.layers if isinstance(layer.mixer, DeltaNet)]
    projected, recalled = a.of(mixers[0])
    fresh = torch.randn_like(projected)

    def step() -> None:
        for mixer in mixers:
            k.scale(fresh, 1.0, projected)  # the rule overwrites its input
            k.delta_rule(
                projected[:, mixer.out.inputs :], mixer.rule, moves, k.state_cache(1, mixer.rule), recalled
            )

    return k.capture(step)
