"""The recipe in docs/training.md, run as it is written."""

import re
from pathlib import Path

import pytest
import torch
from subjects import CONFIG, PREDS, TARGET, to_floats

from gtbench_torch import GeneStructureMetrics

PAGE = Path(__file__).resolve().parents[2] / "docs/training.md"


@pytest.mark.parametrize("has_hidden_states", [False, True])
def test_recipe_logs_scores_of_entire_validation_set(has_hidden_states, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    monkeypatch.chdir(tmp_path)
    from transformers import BertConfig, BertForTokenClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertForTokenClassification(
        BertConfig(vocab_size=3, num_labels=3, output_hidden_states=has_hidden_states, **sizes)
    )
    target = TARGET.masked_fill(torch.arange(60) > 55, -100)
    rows = [{"input_ids": tokens, "labels": labels} for tokens, labels in zip(PREDS, target, strict=True)]
    namespace = {"model": model, "config": CONFIG, "train_set": rows[:4], "val_set": rows}
    namespace["GeneStructureMetrics"] = GeneStructureMetrics
    (recipe,) = re.findall(r"```python\n(from transformers.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    exec(recipe, namespace)

    expected_metric = GeneStructureMetrics(CONFIG, ignore_index=-100, class_dim=-1)
    with torch.no_grad():
        outputs = model.cpu().eval()(PREDS)
    assert (outputs.hidden_states is not None) == has_hidden_states
    expected_metric.update(outputs.logits, target)
    expected = to_floats(expected_metric.compute())
    state = namespace["trainer"].state
    last_entry = [entry for entry in state.log_history if "eval_loss" in entry][-1]
    assert {key: last_entry[f"eval_{key}"] for key in expected} == expected
    assert any(0 < value < 1 for value in expected.values())
    assert state.best_model_checkpoint is not None

    namespace["metric"].update(outputs.logits[:8], target[:8])  # simulates an interrupted evaluation
    repeated_scores = namespace["trainer"].evaluate()
    assert {key: repeated_scores[f"eval_{key}"] for key in expected} == expected
