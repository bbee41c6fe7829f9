import functools
import json

import pytest

from sameseed.core.checkpoint import open_checkpoint
from tests.support.chats import ENDS, REAL_TEMPLATES, Chats, family_tokenizer, real_template


@pytest.fixture(scope="package")
def chats(tmp_path_factory):
    """Takes a real template's name or a template's text, and settings."""
    folder, tokenizer = tmp_path_factory.mktemp("families"), family_tokenizer()
    tokenizer.save_pretrained(folder)
    config = {"vocab_size": len(tokenizer), "max_position_embeddings": 1 << 17}
    (folder / "config.json").write_text(
        json.dumps(config | {"eos_token_id": tokenizer.convert_tokens_to_ids(ENDS)})
    )
    checkpoint = open_checkpoint(str(folder))

    @functools.cache
    def under(template, **settings):
        return Chats(
            checkpoint, real_template(template) if template in REAL_TEMPLATES else template, **settings
        )

    return under
