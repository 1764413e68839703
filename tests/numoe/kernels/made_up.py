"""Formats without a name that, together, have each width of code, each kind of value and each type of scale."""

from numoe import Format

MADE_UP = [
    Format("nf4", block=(1, 64)),
    Format("int3", block=(1, 16), scale="e4m3", global_scale="matrix"),
    Format("uint2", block=(2, 96), scale="fp16", packed=True),
    Format("e3m2", block=(1, 32), scale="e8m0"),
    Format("int7", block=(1, 2**31), scale="e5m3"),
    Format("int4", block=(1, 24)),
    Format("e5m2", block=(32, 32), scale="bf16", decode_to="bf16"),
    Format([-1, 1], block=(1, 128), packed=True),
    Format([-2, -0.3, 0, 0.1, 0.7], global_scale="row"),
    Format("e2m1", block=(1, 16), scale="bf16"),
    Format("uint8", block=(1, 64)),
    Format("int5"),
]
