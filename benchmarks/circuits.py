"""The sweep of all 144 heads of GPT-2 small beside TransformerLens's, and what an estimate of it costs.

TransformerLens runs in an environment of its own (benchmarks/lens-requirements.txt), which `make benchmark-lens` sets
up. Without one, only our half is run.

Both patch each head's output from a clean run into a corrupted one, on the same tokens, and compute all logits.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import transformers

import yax_nb as yax
from benchmarks.timing import in_turn, report

MODEL = "openai-community/gpt2"
HEADS = "//FlaxGPT2Attention/transpose"
STORIES = [
    ("When{} and{} went to the shops,{} gave the bag to", " John", " Mary"),
    ("When{} and{} went to the park,{} gave the ball to", " Tom", " James"),
    ("When{} and{} went to the shops,{} gave an apple to", " Dan", " Sid"),
    ("After{} and{} went to the park,{} gave a drink to", " Martin", " Amy"),
]


def task(count):
    """Tokens of the clean and the corrupted prompts, and for each the right name and the wrong one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    cases = [(text, names, turn) for text, *names in STORIES for turn in (0, 1)][:count]

    def prompts(flip):
        return [tokenizer.encode(tokenizer.bos_token + text.format(*ns, ns[turn ^ flip])) for text, ns, turn in cases]

    answers = [tokenizer.encode(names[1 - turn] + names[turn]) for _, names, turn in cases]
    return {"clean": prompts(0), "corrupted": prompts(1), "answers": answers}


def timed(fn):
    wall, cpu = time.perf_counter(), time.process_time()
    result = fn()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.circuits", description=__doc__)
    parser.add_argument("--lens", metavar="PYTHON", default=os.environ.get("YAX_LENS_PYTHON"), help="one that has it")
    parser.add_argument("--prompts", type=int, default=8, choices=range(1, 9))
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    tokens = task(options.prompts)
    clean, corrupted, answers = (np.array(tokens[name]) for name in ("clean", "corrupted", "answers"))
    gpt2 = transformers.FlaxGPT2LMHeadModel.from_pretrained(MODEL)
    params = jax.device_put(gpt2.params)

    def logits(params, ids):
        return gpt2(ids, params=params).logits

    def logit_difference(logits):
        right, wrong = jnp.take_along_axis(logits[:, -1], answers, axis=1).T
        return (right - wrong).mean()

    def sweep(estimate):
        mox = yax.make_mox(logits)(params, clean)
        _, heads = yax.capture(HEADS, mox)(params, clean)
        run = yax.sweep(HEADS, yax.patch(heads), mox, logit_difference, over=2, estimate=estimate)
        return run, run(params, corrupted)

    def by_head(table):
        layers = table.path.str.split("/").str[2].astype(int)
        return table.assign(layer=layers).pivot(index="layer", columns="position", values="metric").to_numpy()

    (_, table), wall, cpu = timed(lambda: sweep(False))
    print(f"{len(clean)} prompts of {clean.shape[1]} tokens. Trace, capture, compilation and sweep: {wall:.1f} s")
    if options.lens:
        script = Path(__file__).with_name("circuits_lens.py")
        answer = subprocess.check_output([options.lens, script, MODEL], input=json.dumps(tokens), text=True)
        lens = json.loads(answer.splitlines()[-1])
        error = np.abs(by_head(table) - lens["values"]).max()
        print(f"largest difference from TransformerLens {lens['version']}: {error:.1e} (target: 1e-3 or less)")
        report("144 heads / TransformerLens", wall / lens["wall"], 0.7, detail=f"{wall:.1f} s, {lens['wall']:.1f} s")
        report("the same, in CPU time", cpu / lens["cpu"], detail=f"{cpu:.1f} s, {lens['cpu']:.1f} s")
        if not error <= 1e-3:
            sys.exit("The values do not agree.")

    (estimate, rough), first, _ = timed(lambda: sweep(True))
    forward = jax.jit(logits)
    _, compiled, _ = timed(lambda: jax.block_until_ready(forward(params, corrupted)))
    once, again = in_turn(lambda: forward(params, corrupted), lambda: estimate(params, corrupted), rounds=5)
    report("estimate / forward pass, both compiled before", again / once, 5, detail=f"{again:.2f} s, {once:.2f} s CPU")
    report(
        "trace, capture and estimate / first forward pass", first / compiled, detail=f"{first:.1f} s, {compiled:.1f} s"
    )
    print(f"correlation of estimate and sweep: {np.corrcoef(by_head(rough).ravel(), by_head(table).ravel())[0, 1]:.3f}")


if __name__ == "__main__":
    main()
