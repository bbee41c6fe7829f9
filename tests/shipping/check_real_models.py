"""Real weights that are too large for `make test`. REAL_MODELS names others, separated by spaces."""

import os

import pytest
import torch
from transformers import AutoTokenizer

from sameseed import LLM
from tests.support.reference import reference

GRANITES = "ibm-granite/granite-4.0-350m ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ["Why is the sky blue?", "Write a Python function that reverses a list."]


@pytest.mark.parametrize("model", os.environ.get("REAL_MODELS", GRANITES).split())
def test_greedy_replies_equal_those_of_transformers(model):
    tokenizer, theirs = AutoTokenizer.from_pretrained(model), reference(model)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False) for chat in chats
    ]
    expected = [
        theirs.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=32)[0, len(prompt) :].tolist()
        for prompt in prompts
    ]
    del theirs
    replies = LLM(model, max_model_len=1024).generate(prompts, temperature=0, max_tokens=32)
    assert [reply.token_ids for reply in replies] == expected
