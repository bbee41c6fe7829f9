"""Jobs with adapters, up to where an engine would run them."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from sameseed.core.errors import SetupError
from tests.support.batches import Echo, cut_short, jsonl, results, run


def save_adapter(folder, base, value):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 1, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    halves = {f"q_proj.lora_{half}.weight": np.full((1, 1), value, np.float32) for half in "AB"}
    save_file(halves, folder / "adapter_model.safetensors")
    return str(folder)


@pytest.mark.parametrize("as_model", [False, True])
def test_a_job_resumes_only_with_the_same_adapter_content(model, tmp_path, as_model):
    def job(folder, echo, run=run):
        served, adapters = (folder, {}) if as_model else (model, {"tuned": folder})
        return run(served, source, tmp_path / "out.jsonl", echo, adapters=adapters)

    (source := tmp_path / "in.jsonl").write_text(jsonl({"prompt": text} for text in "abc"))
    job(save_adapter(tmp_path / "tuned", model, 1), Echo(cut_after=1), cut_short)
    with pytest.raises(SetupError, match=r"the adapter '.*tuned' has changed"):
        job(save_adapter(tmp_path / "tuned", model, 2), Echo())
    with pytest.raises(SetupError, match="the adapter"):
        run(model, source, tmp_path / "out.jsonl")
    job(save_adapter(tmp_path / "moved", model, 1), echo := Echo())
    assert echo.prompts == ["b", "c"]


def test_a_column_names_each_rows_model_only_if_asked(model, tmp_path):
    def models(output, **flags):
        run(model, source, tmp_path / output, flags={"template": "{text}"} | flags)
        return [
            line["response"]["body"]["request"].get("model") for line in results(tmp_path / output).values()
        ]

    (source := tmp_path / "in.csv").write_text("text,model\na, tuned\nb,\n")
    assert (models("plain.jsonl"), models("out.jsonl", model_column="model")) == (
        [None, None],
        ["tuned", None],
    )
    with pytest.raises(SetupError, match="another input"):
        models("plain.jsonl", model_column="model")
    with pytest.raises(SetupError, match="--model-column"):
        models("other.jsonl", model_column="adapter")
