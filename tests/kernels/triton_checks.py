"""Run as a script, since Triton chooses between interpreting and compiling when it is imported."""

import sys
from functools import partial

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from hubert_lightning.kernels import checks, cuda, reference
from hubert_lightning.kernels import triton_attention as ours
from hubert_lightning.kernels.frames import Frames


def interpret():
    cuda._check_triton(torch.empty(0), 16)  # as on first use
    queries, keys = Frames.of_lengths([70, 1, 0, 129]), Frames.of_lengths([130, 3, 5, 64])
    seed = torch.tensor([2**31 - 2, 5, 77_777_777], dtype=torch.int32)
    q, kv = (checks.noise(shape, torch.empty(0)).requires_grad_() for shape in [(200, 2, 64), (202, 2, 2, 64)])
    for dropout, plain in [
        (0.0, reference.attend),
        *((p, partial(ours.attend_plainly, seed=seed)) for p in (0.1, 0.6)),
    ]:
        found, expected = (
            checks.with_gradients(attend(q, *kv.unbind(1), queries, keys, dropout), [q, kv])
            for attend in (partial(ours.attend, seed=seed), plain)
        )
        print(checks.distance(found, expected))


def build():
    """For an A100 and an H100. Prints each kernel's shared memory."""
    kernels = {"_forward": ours.FORWARD_TILES, "_query_grad": ours.QUERY_GRAD_TILES, "_key_grad": ours.KEY_GRAD_TILES}
    types = dict.fromkeys(["LOG_SUMS", "MEAN_GRADS"], "*fp32") | dict.fromkeys(["scale", "kept_share"], "fp32")
    types |= dict.fromkeys(["QUERY_BOUNDS", "KEY_BOUNDS", "SEED"], "*i32")
    for architecture, drops in ((80, True), (90, True), (90, False)):
        for name, tiles in kernels.items():
            kernel = getattr(ours, name)
            constants = {"HEADS": 12, "SIZE": 64, "DROPS": drops, "QUERIES": tiles.queries, "KEYS": tiles.keys}
            known = types | dict.fromkeys(constants, "constexpr")
            signature = {arg: known.get(arg, "*bf16" if arg.isupper() else "i32") for arg in kernel.arg_names}
            aligned = [n for n, (arg, kind) in enumerate(signature.items()) if kind[0] == "*" or "stride" in arg]
            source = ASTSource(kernel, signature, constants, {(n,): [["tt.divisibility", 16]] for n in aligned})
            options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
            built = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
            assert built.asm["cubin"] and ("wgmma" if architecture == 90 else "mma.sync") in built.asm["ptx"]
            print(built.metadata.shared)


if __name__ == "__main__":
    {"interpret": interpret, "build": build}[sys.argv[1]]()
