"""Language models as optimum, onnxruntime-genai's builder and torch.onnx export them, kept in the build folder."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from helpers import BUILD
from real_models import kept

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It needs an older transformers than the other tests, so `make test-full` installs it apart.
OPTIMUM = BUILD / "optimum"


def kept_folder(source, exporter, make):
    return kept(f"{Path(source).name}-{exporter}", lambda path: make(path.parent)).parent


def by_optimum(source, task="text-generation"):
    if not OPTIMUM.exists():
        pytest.skip(f"needs optimum-onnx in {OPTIMUM}")

    def export(folder):
        command = ["-m", "optimum.commands.optimum_cli", "export", "onnx", "-m", source, "--task", f"{task}-with-past"]
        subprocess.run([sys.executable, *command, folder], check=True, env=os.environ | {"PYTHONPATH": str(OPTIMUM)})

    return kept_folder(source, "optimum", export)


def by_builder(source, precision="fp32", provider="cpu"):
    def export(folder):
        builder = Path(importlib.util.find_spec("onnxruntime_genai").origin).parent / "models/builder.py"
        options = ["-i" if isinstance(source, Path) else "-m", source, "-o", folder, "-c", folder / "cache"]
        options += ["-p", precision, "-e", provider, "--extra_options", "hf_token=false"]
        subprocess.run([sys.executable, builder, *options], check=True)

    return kept_folder(source, f"builder-{precision}-{provider}", export)


class FlatCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(input_ids, attention_mask, position_ids, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def by_torch(source):
    def export(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(source).eval()
        config = model.config
        names = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
        head = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        past = [torch.randn(2, config.num_key_value_heads, 5, head) for _ in names]
        tokens = {0: "batch", 1: "tokens"}
        torch.onnx.export(
            FlatCache(model).eval(),
            (torch.ones(2, 3).long(), torch.ones(2, 8).long(), torch.arange(5, 8).repeat(2, 1), past),
            folder / "model.onnx",
            input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
            output_names=["logits", *(f"present.{name}" for name in names)],
            dynamic_shapes=(tokens, {0: "batch", 1: "total"}, tokens, [{0: "batch", 2: "past"} for _ in names]),
        )

    return kept_folder(source, "torch", export)


def random_model(family):
    """A small one of transformers' family, as a folder that the exporters read."""
    settings = {
        "Gemma2": {"sliding_window": 8, "head_dim": 32},
        "Lfm2": {"layer_types": ["conv", "full_attention"]},
        "Mistral": {"sliding_window": 8},
        "Phi3": {"original_max_position_embeddings": 256},
    }

    def save(folder):
        config = getattr(transformers, f"{family}Config")(
            vocab_size=600, hidden_size=128, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4,
            num_key_value_heads=2, max_position_embeddings=256, initializer_range=0.1, pad_token_id=0, bos_token_id=1,
            eos_token_id=2, **settings.get(family, {}),
        )  # fmt: skip
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        save_tokenizer(folder)

    return kept_folder(family, "random", save)


def save_tokenizer(folder):
    """The builder insists on one."""
    from tokenizers import Tokenizer, models

    transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"?": 0}, "?"))).save_pretrained(
        folder
    )
