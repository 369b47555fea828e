"""build.py FOLDER: trains the tiny target and its EAGLE-3 drafter, and writes prompts for them. Downloads nothing."""

import json
import sys
from pathlib import Path

import drafter
import language
import target
import torch

MOST_ERRORS = 0.02
"""The share of words on which a model may differ from what it was taught. More would move the known acceptance."""


def build(folder):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    target_model = target.trained()
    drafter_model = drafter.trained(target_model)
    errors = {"target": target.error_rate(target_model), "drafter": drafter.error_rate(drafter_model, target_model)}
    print(f"error rates: {errors}")
    if max(errors.values()) > MOST_ERRORS:
        sys.exit("the tiny models did not learn their language")
    target.save(target_model, folder / "target")
    drafter.save(drafter_model, folder / "drafter")
    for dialect in language.DIALECTS:
        records = ({"messages": [{"role": "user", "content": text}]} for text in language.prompts(dialect))
        (folder / f"{dialect}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))


if __name__ == "__main__":
    build(Path(sys.argv[1]))
