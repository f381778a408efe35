"""Hugging Face models, each decorated with one line, against eager torch and Inductor.

Needs `pip install transformers`, and downloads four small models.
"""

import argparse
import copy
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

from autoselect import autoselect, verify
from autoselect.backends import best_device
from benchmarks.harness import empty_cache, hardware, interleaved, ratio, seconds

MODELS = {
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2"),
    "SmolLM2-135M": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "flan-t5-small": ("AutoModelForSeq2SeqLM", "google/flan-t5-small"),
    "ResNet-50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
}
TEXT = "The same maths can be written in several ways, and the choice changes a kernel's speed. "
NEW_TOKENS = 24
DEVICE = best_device()


def load(name: str) -> tuple[Any, dict[str, torch.Tensor]]:
    kind, repository = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval()
    if name == "ResNet-50":
        coarse = torch.randn(4, 3, 14, 14, generator=torch.Generator().manual_seed(0))
        inputs = {"pixel_values": torch.nn.functional.interpolate(coarse, 224, mode="bicubic")}
    else:
        ids = transformers.AutoTokenizer.from_pretrained(repository)(TEXT * 40).input_ids[:512]
        inputs = {"input_ids": torch.tensor([ids])}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.zeros(1, 1, dtype=torch.long)
    return model.to(DEVICE), {key: value.to(DEVICE) for key, value in inputs.items()}


def twin(model: Any) -> Any:
    """A copy on the same weights, so that their place in memory favours nobody."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def answer(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    if "pixel_values" in inputs:
        return model(**inputs).logits.topk(5).indices
    prompt = inputs["input_ids"][:, :16]
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)


def first_call(name: str, cache: str) -> float:
    """In a new process, so that Dynamo's own start is included."""
    command = [sys.executable, "-m", "benchmarks.models", name, "--first-call", cache]
    return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])


def compare(name: str, rounds: int) -> None:
    with empty_cache() as cache:
        cold, warm = first_call(name, cache), first_call(name, cache)
        eager, inputs = load(name)
        models = {"eager": eager, "autoselect": autoselect(twin(eager)), "inductor": twin(eager)}
        models["inductor"].forward = torch.compile(models["inductor"].forward)
        checked = verify(models["autoselect"], **inputs)
        same = torch.equal(answer(models["autoselect"], inputs), answer(eager, inputs))
        print(
            f"{name}: same answer {same}, verify {checked.ok} ({checked.max_error:.1e}), ", end=""
        )
        print(f"first call {cold:.1f} s cold, {warm:.1f} s warm")
        phases: dict[str, Callable[[Any], object]] = {"prefill": lambda model: model(**inputs)}
        if "input_ids" in inputs:
            phases["decode"] = lambda model: answer(model, inputs)
        for phase, run in phases.items():
            calls = {label: lambda m=model, r=run: r(m) for label, model in models.items()}
            times = interleaved(calls, rounds, device=DEVICE.type)
            ours, inductor = (ratio(times, label, "eager") for label in ("autoselect", "inductor"))
            print(
                f"  {phase}: time over eager's: autoselect {ours}, Inductor {inductor}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--first-call", metavar="CACHE", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if arguments.first_call:
        from autoselect import configure

        configure(cache_dir=arguments.first_call)
        model, inputs = load(arguments.names[0])
        print(seconds(lambda: autoselect(model)(**inputs), device=DEVICE.type))
        return
    print(hardware(DEVICE))
    for name in arguments.names:
        torch.compiler.reset()
        compare(name, arguments.rounds)


if __name__ == "__main__":
    main()
