import subprocess
import sys

import numpy as np
import torch
from inference_helpers import save_recognizer
from support import write_corpus

from hubert_lightning.kernels import torch_internals

PROGRAM = """
import sys
from hubert_lightning.cli import main
main()
sys.exit(" ".join({"lightning", "sympy", "torch._dynamo", "wandb"} & set(sys.modules)) or None)
"""


def test_scoring_imports_neither_the_compiler_nor_lightning(tmp_path):
    """Each takes as long as torch itself."""
    model, corpus = save_recognizer(tmp_path / "model.ckpt"), write_corpus(tmp_path / "c", [[np.zeros(8000)]], ["a"])
    done = subprocess.run([sys.executable, "-c", PROGRAM, "score", model, corpus], capture_output=True, text=True)
    assert done.returncode == 0 and "wer" in done.stdout, done.stderr


def test_the_compiler_still_heeds_our_marks():
    calls, graphs = [], []
    factor = torch_internals.constant_when_compiled(lambda: calls.append("factor") or 3)
    apart = torch_internals.never_compiled(lambda x: x.cos())

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    compiled, x = torch.compile(lambda x: apart(x.sin() * factor()).exp(), backend=backend), torch.ones(2)
    compiled(x)
    calls.clear()
    assert torch.equal(compiled(x), (3 * x.sin()).cos().exp())
    assert not calls and "exp" in "".join(graphs) and "cos" not in "".join(graphs)
