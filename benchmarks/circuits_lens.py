"""TransformerLens's half of benchmarks/circuits.py. Reads tokens as JSON, and prints values and times."""

import json
import sys
import time
from importlib.metadata import version

import torch
import transformers
from transformer_lens import HookedTransformer, patching

tokens, name = json.load(sys.stdin), sys.argv[1]
clean, corrupted, answers = (torch.tensor(tokens[key]) for key in ("clean", "corrupted", "answers"))
torch.set_grad_enabled(False)
model = HookedTransformer.from_pretrained(
    "gpt2",
    hf_model=transformers.AutoModelForCausalLM.from_pretrained(name),
    tokenizer=transformers.AutoTokenizer.from_pretrained(name),
    device="cpu",
)


def logit_difference(logits):
    right, wrong = logits[:, -1].gather(1, answers).T
    return (right - wrong).mean()


wall, cpu = time.perf_counter(), time.process_time()
_, cache = model.run_with_cache(clean, names_filter=lambda hook: hook.endswith("hook_z"))
values = patching.get_act_patch_attn_head_out_all_pos(model, corrupted, cache, logit_difference)
times = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
print(json.dumps({"values": values.tolist(), "version": version("transformer-lens"), **times}))
