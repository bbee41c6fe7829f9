"""Small tokenizers with what gpt2 and SmolLM2 lack: byte fallback, an automatic BOS, reasoning markers."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.tokens.vocabulary import Vocabulary

CORPUS = [
    "The cat sat on the mat, and then the other cat sat on that hat in London.",
    "Hello there! One, two, three: I think that the answer is in the thing.\n\nSo we think again.",
    'user assistant system {"name": "cat", "value": 12, "items": [true, false, null]}',
    "abcd abcd abab bcbc café naïve 第五项修炼 第五项 привет мир 😀😀",
    "</p> </b> <b> <p> .</ >\n >\n",
]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INSTRUCT = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'assistant' %}{{ message.content }}{{ eos_token }}"
    "{% else %}[INST] {{ message.content }} [/INST]{% endif %}{% endfor %}"
)
REASONING = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% else %}OPENING{% endif %}{% endif %}"
)


def byte_level_tokenizer(*, added=(), special=(), chat_template=CHATML):
    """About 400 tokens. 0 is <|endoftext|>, 1 <|im_start|>, and 2 <|im_end|>, which ends a reply."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in added])
    tokenizer.add_special_tokens(list(special))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=chat_template
    )


def sentencepiece_tokenizer(*, chat_template=INSTRUCT):
    """Llama 2's kind, with ▁ and <0xNN>. It adds BOS (1), and so does its template. 2 ends a reply."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    latin = ["".join(character for character in line if character < "\u0100") for line in CORPUS]
    learner.train_from_iterator(latin, trainers.BpeTrainer(vocab_size=140, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocab = {name: token for token, name in enumerate(names)}
    merges = [tuple(pair) for pair in learned["merges"]]

    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(names[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=chat_template,
    )


def reasoning_tokenizer(*, markers="added", opened=False):
    """Byte-level, with <think> and </think> as "added" tokens, "special" ones, or "spelled" in several.

    With `opened`, the template starts the reasoning in the prompt.
    """
    tokens = {} if markers == "spelled" else {markers: ("<think>", "</think>")}
    template = REASONING.replace("OPENING", "<think>" if opened else "")
    return byte_level_tokenizer(chat_template=template, **tokens)


def vocabulary_of(tokenizer, folder, **config):
    """The vocabulary that a model with this tokenizer would have."""
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"vocab_size": len(tokenizer)} | config))
    return Vocabulary.of(open_checkpoint(str(folder)))
