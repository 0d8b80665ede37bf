"""An ordinary torch_npu script, which needs transformers: `npuloop run examples/distilgpt2.py`."""

import time

import torch_npu  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME, PROMPT, TOKENS = "distilbert/distilgpt2", "A stream of work that never waits", 32


def generate(model, inputs):
    """Twice, since the first run also loads code and works out shapes."""
    for _ in range(2):
        start = time.perf_counter()
        options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}
        tokens = model.generate(**inputs, **options, pad_token_id=0).tolist()
        print(f"{model.device}: {time.perf_counter() - start:.2f} s of real time")
    return tokens


tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
inputs = tokenizer(PROMPT, return_tensors="pt")
on_cpu = generate(model, inputs)
on_npu = generate(model.to("npu"), inputs.to("npu"))
print(tokenizer.decode(on_npu[0]))
if on_npu != on_cpu:
    raise SystemExit("the tokens differ from the CPU's")
print("The tokens are the CPU's.")
