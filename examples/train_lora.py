"""Trains a LoRA adapter by policy gradient on the CPU, with rollouts from sameseed.

The model learns to name a country's capital and then stop. docs/training.md explains the output.
"""

import hashlib
from statistics import mean
from tempfile import TemporaryDirectory

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from sameseed import LLM, Reply

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, GROUP, TEMPERATURE, MAX_TOKENS = 6, 6, 0.9, 10
TRAINING = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Spain": "Madrid"}
HELD_OUT = {"Italy": "Rome", "Germany": "Berlin", "China": "Beijing", "Greece": "Athens", "Peru": "Lima"}


def roll_out(llm: LLM, capitals: dict[str, str], seed: int) -> tuple[list[list[Reply]], Tensor]:
    """A group of replies for each country, and their rewards as [countries, GROUP]."""
    system = {"role": "system", "content": "Answer briefly."}
    replies = llm.chat(
        [[system, {"role": "user", "content": f"Capital of {country}?"}] for country in capitals],
        model="policy",
        n=GROUP,
        seed=seed,
        temperature=TEMPERATURE,
        max_tokens=MAX_TOKENS,
        logprobs=True,
    )
    groups = [replies[start : start + GROUP] for start in range(0, len(replies), GROUP)]
    rewards = [
        [float(capital in reply.text and reply.finish_reason == "stop") for reply in group]
        for capital, group in zip(capitals.values(), groups, strict=True)
    ]
    return groups, torch.tensor(rewards)


def log_ratios(policy: nn.Module, group: list[Reply]) -> list[Tensor]:
    """For each reply's tokens, the trainer's logprobs less those that they were sampled with."""
    sequences = [torch.tensor(reply.prompt_token_ids + reply.token_ids) for reply in group]
    inputs = nn.utils.rnn.pad_sequence(sequences, batch_first=True)[:, :-1]  # no real token sees the padding
    logits = policy(inputs, logits_to_keep=max(len(reply.token_ids) for reply in group)).logits
    return [
        logprobs[range(len(reply.token_ids)), reply.token_ids]
        - torch.tensor([sampled.value for sampled in reply.logprobs])
        for logprobs, reply in zip((logits / TEMPERATURE).log_softmax(-1), group, strict=True)
    ]


def learn(policy: nn.Module, groups: list[list[Reply]], rewards: Tensor) -> float:
    """Add up the gradient. Returns the largest gap between a trainer's logprob and the sampler's."""
    gap = 0.0
    for group, advantages in zip(groups, rewards - rewards.mean(1, keepdim=True), strict=True):
        ratios = log_ratios(policy, group)
        weights = torch.stack([each.exp().sum() for each in ratios])
        (-(advantages * weights).mean()).backward()
        gap = max(gap, torch.cat(ratios).abs().max().item())
    return gap


def digest(groups: list[list[Reply]]) -> str:
    """It covers every bit of every token and logprob, and the adapter's fingerprint."""
    return hashlib.sha256(repr(groups).encode()).hexdigest()[:12]


def evaluate(llm: LLM, when: str) -> None:
    groups, rewards = roll_out(llm, HELD_OUT, seed=0)
    length = mean(len(reply.token_ids) for group in groups for reply in group)
    print(f"held out {when}: reward {rewards.mean():.2f}, {length:.1f} tokens, such as {groups[0][0].text!r}")


def main() -> None:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    policy = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in policy.parameters() if each.requires_grad], lr=1e-3)
    llm = LLM(MODEL, device="cpu", max_model_len=64, logprobs_mode="processed_logprobs")

    with llm, TemporaryDirectory() as folder:

        def publish() -> None:
            policy.save_pretrained(folder, save_embedding_layers=False)
            llm.load_adapter("policy", folder)

        publish()
        evaluate(llm, "before")
        for step in range(1, STEPS + 1):
            groups, rewards = roll_out(llm, TRAINING, seed=step)
            gap = learn(policy, groups, rewards)
            optimizer.step()
            optimizer.zero_grad()
            publish()
            print(
                f"step {step}: reward {rewards.mean():.2f}, logprob gap {gap:.0e}, rollouts {digest(groups)}"
            )
        evaluate(llm, "after")


if __name__ == "__main__":
    main()
