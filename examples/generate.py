"""Generate text with distilgpt2, decorated with one line. Needs `pip install transformers`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from autoselect import autoselect, decisions, verify

NAME = "distilbert/distilgpt2"

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = autoselect(AutoModelForCausalLM.from_pretrained(NAME).eval())
    prompt = tokenizer("The quickest way to compute a tangent is", return_tensors="pt")
    with torch.no_grad():
        print(verify(model, **prompt))
        print(tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0]))
    for decision in decisions():
        print(f"{decision.subject} at {decision.shape}: {decision.winner}, {decision.speedup}x")
