"""The models, and what they are asked."""

import copy
from argparse import Namespace
from typing import Any

import torch
import transformers

from autoselect.backends import best_device
from benchmarks.harness import DTYPES

MODELS = {
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2"),
    "SmolLM2-135M": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "flan-t5-small": ("AutoModelForSeq2SeqLM", "google/flan-t5-small"),
    "all-MiniLM-L6-v2": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "ViT-base": ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "ResNet-50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
}
IMAGES = {"ViT-base": 2, "ResNet-50": 4}
TEXT = "The same maths can be written in several ways, and the choice changes a kernel's speed. "
NEW_TOKENS = 24
DEVICE = best_device()

Inputs = dict[str, torch.Tensor]


def _inputs(name: str, model: Any, batch: int) -> Inputs:
    if name in IMAGES:
        coarse = torch.randn(IMAGES[name] * batch, 3, 14, 14)
        pixels = torch.nn.functional.interpolate(coarse, 224, mode="bicubic")
        return {"pixel_values": pixels.to(model.dtype)}
    ids = transformers.AutoTokenizer.from_pretrained(MODELS[name][1])(TEXT * 40).input_ids
    rows, length = (1, 512) if model.can_generate() else (8, 256)
    inputs = {"input_ids": torch.tensor([ids[:length]] * rows * batch)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.zeros(batch, 1, dtype=torch.long)
    return inputs


def load(name: str, dtype: str, arguments: Namespace) -> tuple[Any, Inputs]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.compiler.reset()
    torch.manual_seed(0)
    kind, repository = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    if arguments.random_weights:
        config = transformers.AutoConfig.from_pretrained(repository)
        model = kind.from_config(config, dtype=DTYPES[dtype])
    else:
        model = kind.from_pretrained(repository, dtype=DTYPES[dtype])
    inputs = _inputs(name, model, arguments.batch)
    return model.eval().to(DEVICE), {key: value.to(DEVICE) for key, value in inputs.items()}


def twin(model: Any) -> Any:
    """A copy on the same weights, so that their place in memory favours nobody."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def under_inductor(model: Any) -> Any:
    model.forward = torch.compile(model.forward)
    return model


def generate(model: Any, inputs: Inputs) -> torch.Tensor:
    prompt = inputs["input_ids"][:, :16]
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
