"""Exports real models for the tests, and keeps the files in the build folder.

The weights are the trained ones from Hugging Face. With KILN_TEST_WEIGHTS=random, as on a machine without a network,
the same architectures get random ones.
"""

import functools
import os
import shutil
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torchvision
import transformers
from helpers import BUILD

TRAINED = os.environ.get("KILN_TEST_WEIGHTS") != "random"
EXPORTERS = ("torchscript", "dynamo")
GPT_LAYERS, GPT_HEADS, GPT_HEAD_WIDTH = 6, 12, 64


@dataclass
class Recipe:
    module: torch.nn.Module
    inputs: dict  # name -> example
    outputs: list
    axes: dict = field(default_factory=dict)  # input name -> {axis: symbol}


class Calling(torch.nn.Module):
    """`model` with plain tensors at its edge: `call(model, *inputs)`."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def load(kind, name, config):
    return kind.from_pretrained(name) if TRAINED else kind(config())


def resnet18():
    if TRAINED:
        import timm

        model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    else:
        model = torchvision.models.resnet18()
    module = Calling(model, lambda model, image: model(image))
    return Recipe(module, {"image": torch.randn(2, 3, 224, 224)}, ["logits"], {"image": {0: "batch"}})


def minilm():
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    names = ["input_ids", "attention_mask", "token_type_ids"]
    module = Calling(transformers.BertModel(config), lambda model, *inputs: model(**dict(zip(names, inputs)))[0])
    inputs = {name: torch.ones(2, 9, dtype=torch.int64) for name in names}
    inputs["attention_mask"][0, -1] = 0
    return Recipe(module, inputs, ["last_hidden_state"], {name: {0: "batch", 1: "length"} for name in names})


def distilgpt2():
    def call(model, ids, mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(GPT_LAYERS):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    model = load(
        transformers.GPT2LMHeadModel, "distilbert/distilgpt2", lambda: transformers.GPT2Config(n_layer=GPT_LAYERS)
    )
    past = {f"past{i}": torch.randn(2, GPT_HEADS, 5, GPT_HEAD_WIDTH) for i in range(2 * GPT_LAYERS)}
    inputs = {"ids": torch.ones(2, 3, dtype=torch.int64), "mask": torch.ones(2, 8, dtype=torch.int64), **past}
    axes = {"ids": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "total"}}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    return Recipe(Calling(model, call), inputs, ["logits", *(f"present{i}" for i in range(len(past)))], axes)


def whisper():
    def call(model, features, ids):
        mask = torch.ones_like(ids)
        return model(features, decoder_input_ids=ids, decoder_attention_mask=mask, use_cache=False).logits

    model = load(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny", transformers.WhisperConfig)
    inputs = {"features": torch.randn(2, 80, 3000), "ids": torch.ones(2, 4, dtype=torch.int64)}
    axes = {"features": {0: "batch"}, "ids": {0: "batch", 1: "length"}}
    return Recipe(Calling(model, call), inputs, ["logits"], axes)


@functools.cache
def flan_t5():
    """Its residual stream passes float16's range, which the random weights are scaled to do too."""

    def config():
        sizes = {"d_ff": 1024, "num_layers": 8, "num_heads": 6}
        return transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", tie_word_embeddings=False)

    model = load(transformers.T5ForConditionalGeneration, "google/flan-t5-small", config)
    for name, weights in model.named_parameters():
        if not TRAINED and name.endswith("wo.weight"):
            weights.data *= 1e5
    return model


def flan_t5_encoder():
    module = Calling(flan_t5(), lambda model, ids, mask: model.encoder(input_ids=ids, attention_mask=mask)[0])
    inputs = {name: torch.ones(2, 9, dtype=torch.int64) for name in ("ids", "mask")}
    inputs["mask"][0, -1] = 0
    return Recipe(module, inputs, ["encoded"], {name: {0: "batch", 1: "length"} for name in inputs})


def flan_t5_decoder():
    def call(model, ids, encoded, mask):
        given = {"decoder_input_ids": ids, "decoder_attention_mask": torch.ones_like(ids), "attention_mask": mask}
        return model(encoder_outputs=(encoded,), use_cache=False, **given).logits

    inputs = {"ids": torch.ones(2, 4, dtype=torch.int64), "encoded": torch.randn(2, 9, 512)}
    inputs["mask"] = torch.ones(2, 9, dtype=torch.int64)
    inputs["mask"][0, -1] = 0
    axes = {name: {0: "batch", 1: "written" if name == "ids" else "length"} for name in inputs}
    return Recipe(Calling(flan_t5(), call), inputs, ["logits"], axes)


def detr():
    def call(model, image):
        result = model(pixel_values=image)
        return result.logits, result.pred_boxes

    def config():
        return transformers.DetrConfig(backbone_config=transformers.ResNetConfig(out_features=["stage4"]))

    module = Calling(load(transformers.DetrForObjectDetection, "facebook/detr-resnet-50", config), call)
    axes = {"image": {0: "batch", 2: "height", 3: "width"}}
    return Recipe(module, {"image": torch.randn(2, 3, 160, 224)}, ["logits", "boxes"], axes)


def vit():
    model = load(transformers.ViTForImageClassification, "google/vit-base-patch16-224", transformers.ViTConfig)
    module = Calling(model, lambda model, image: model(pixel_values=image).logits)
    return Recipe(module, {"image": torch.randn(2, 3, 224, 224)}, ["logits"], {"image": {0: "batch"}})


def mask_rcnn():
    names = ["boxes", "labels", "scores", "masks"]
    model = torchvision.models.detection.maskrcnn_resnet50_fpn(
        weights_backbone=None,
        num_classes=5,
        min_size=160,
        max_size=256,
        rpn_post_nms_top_n_test=50,
        box_detections_per_img=8,
    )
    module = Calling(model, lambda model, image: tuple(map(model([image])[0].get, names)))
    return Recipe(module, {"image": torch.rand(3, 120, 150)}, names, {"image": {1: "height", 2: "width"}})


def write(recipe, exporter, path):
    options = {"dynamo": False, "dynamic_axes": recipe.axes, "opset_version": 17}
    if exporter == "dynamo":
        shapes = [dict.fromkeys(recipe.axes.get(name, {}), torch.export.Dim.DYNAMIC) for name in recipe.inputs]
        options = {"dynamo": True, "dynamic_shapes": (tuple(shapes),), "verbose": False}
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        examples = tuple(recipe.inputs.values())
        torch.onnx.export(
            recipe.module.eval(),
            examples,
            path,
            input_names=list(recipe.inputs),
            output_names=recipe.outputs,
            **options,
        )


def kept(name, make):
    """The path of a model, which `make(path)` writes unless an earlier test has."""
    folder = BUILD / "models" / name
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            make(draft / "model.onnx")
            if not folder.exists():
                draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder / "model.onnx"


def exported(recipe, exporter):
    torch.manual_seed(0)
    name = f"{recipe.__name__}-{exporter}-{'trained' if TRAINED else 'random'}"
    return kept(name, lambda path: write(recipe(), exporter, path))


@functools.cache
def photograph(height, width):
    """A cat as [1, 3, height, width], from 0 to 1; smooth noise where the weights are random too."""
    if TRAINED:
        from skimage import data

        image = torch.from_numpy(data.chelsea()).permute(2, 0, 1)[None] / 255
    else:
        image = torch.from_numpy(np.random.default_rng(0).random((1, 3, 24, 24), np.float32))
    return torch.nn.functional.interpolate(image, (height, width), mode="bilinear", antialias=True).numpy()
