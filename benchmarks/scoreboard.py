#!/usr/bin/env python3
"""Times and checks a library with the coli_cuda ABI at GLM-5.2's shapes, beside floors and peers.

A time is the median wall time of one call, in µs, as a C caller sees it. Calls on device pointers are
queued in a batch and synchronised once. An error is |out - ref| / |ref| against float64. A floor is the
longest of three times, at rates measured in the same run: resident bytes over memory bandwidth,
arithmetic at the bf16 rate, and the busier direction's host bytes over the bus. It leaves out launch latency.

A case's target holds for an H100 SXM. It grows by a share of the time that one thread needs to copy the
call's pageable arrays, since that rate differs between hosts. The exit status is 1 if a case misses its
target or its error bound.
"""

import ctypes as C
import json
import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import Tensor
from torch.nn.functional import silu

from common import (
    DEVICE,
    Array,
    Call,
    Library,
    Refused,
    argument_parser,
    capture,
    copies,
    error_cell,
    fastest,
    graph_us,
    median_us,
    normal,
    print_header,
    print_row,
    rng,
    time_cell,
)

WIDTH, HIDDEN, HEADS, NOPE, ROPE, VALUE, LATENT = 6144, 2048, 64, 192, 64, 256, 512
# The ABI's fmt, the bits of a weight, and the group size.
FORMATS = {"f32": (0, 32, 0), "q8": (1, 8, 0), "q4": (2, 4, 0), "q2": (3, 2, 0), "q4g64": (4, 4, 64)}
COPY_SHARE = 0.4
MAX_ERROR, MAX_ATTENTION_ERROR, MAX_FOOTPRINT = 1e-5, 5e-5, 1.01
# PyTorch's int4 kernel is made for decode. Past this many rows only cuBLAS is a fair peer.
MAX_INT4_PEER_ROWS = 16
ROW_OUTLIERS, OUTLIER = 4, 1e4

Function: TypeAlias = Callable[[Tensor], Tensor]


@dataclass
class Options:
    peers: bool
    outliers: bool


@dataclass
class Result:
    us: float
    error: float | None = None
    max_error: float = MAX_ERROR
    bytes: int = 0
    flop: float = 0
    host: tuple[int, int] = (0, 0)  # Bytes to the device, and back.
    footprint: float | None = None
    peers: dict[str, float] = field(default_factory=dict)


def f64(values: Array | Tensor) -> Tensor:
    return torch.as_tensor(values).cuda().double()


def poisoned(*shape: int) -> Array:
    return np.full(shape, np.nan, np.float32)


def error(out: Array | Tensor, ref: Tensor) -> float:
    return ((f64(out) - ref).norm() / ref.norm()).item()


def activations(rows: int, cols: int, outliers: bool) -> Array:
    x = normal(rows, cols)
    if outliers:
        np.put_along_axis(x, rng.integers(0, cols, (rows, ROW_OUTLIERS)), OUTLIER, 1)
    return x


def placed(values: Array, resident: bool) -> Any:
    """A device copy that is complete, since the library has streams of its own, or else the host array."""
    if not resident:
        return values
    copy = torch.from_numpy(values).cuda()
    torch.cuda.synchronize()
    return copy


class Weight:
    """A random [rows, cols] matrix, resident in the library."""

    def __init__(self, lib: Library, name: str, rows: int, cols: int) -> None:
        self.cols, (self.fmt, self.bits, group) = cols, FORMATS[name]
        self.scales: Array | None = None
        if name == "f32":
            data = torch.randn(rows, cols, device="cuda") / cols**0.5
        else:
            data = torch.randint(0, 256, (rows, cols * self.bits // 8), dtype=torch.uint8, device="cuda")
            spread = 2**self.bits / 12**0.5 * cols**0.5
            self.scales = (rng.uniform(0.5, 1.5, (rows, cols // (group or cols))) / spread).astype(np.float32)
        self.data = data.cpu().numpy()
        self.bytes = self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)
        self.handle = lib.upload(self.data, self.scales, self.fmt, cols, group)

    def dense(self) -> Tensor:
        raw = torch.from_numpy(self.data).cuda()
        if self.scales is None:
            return raw.double()
        if self.bits == 8:
            codes = raw.view(torch.int8).double()
        else:
            fields = [(raw >> shift) & (2**self.bits - 1) for shift in range(0, 8, self.bits)]
            codes = torch.stack(fields, -1).flatten(1).double() - 2 ** (self.bits - 1)
        return codes * f64(self.scales).repeat_interleave(self.cols // self.scales.shape[1], 1)


def int4_peer(rows: int, cols: int) -> Function:
    """PyTorch's int4 kernel: groups of 128, bf16 activations."""
    raw = torch.randint(0, 256, (rows, cols // 2), dtype=torch.uint8, device="cuda")
    packed = torch.ops.aten._convert_weight_to_int4pack(raw, 8)
    scales = (torch.rand(cols // 128, rows, 2, device="cuda") / cols).bfloat16()
    return lambda x: torch.ops.aten._weight_int4pack_mm(x, packed, 128, scales)


def bf16_weights(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) / shape[-1] ** 0.5


def bf16_peer(rows: int, cols: int) -> Function:
    """cuBLAS on weights already expanded to bf16."""
    w = bf16_weights(rows, cols)
    return lambda x: x @ w.T


def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, 1)
    return silu(gate) * up


def looped_experts(peer: Callable[[int, int], Function], rows: list[int]) -> Function:
    layers = [(peer(2 * HIDDEN, WIDTH), peer(WIDTH, HIDDEN)) for _ in rows]
    return lambda x: torch.cat(
        [down(swiglu(gate_up(part))) for part, (gate_up, down) in zip(x.split(rows), layers, strict=True)]
    )


def grouped_experts(rows: list[int]) -> Function:
    """All experts in two grouped GEMMs, on bf16 weights."""
    gate_up, down = bf16_weights(len(rows), 2 * HIDDEN, WIDTH), bf16_weights(len(rows), WIDTH, HIDDEN)
    ends = torch.tensor(rows, device="cuda").cumsum(0).int()
    return lambda x: torch._grouped_mm(swiglu(torch._grouped_mm(x, gate_up.mT, offs=ends)), down.mT, offs=ends)


def round_trip_us(build: Callable[[], Function], rotation: int, x: Array) -> float:
    """A peer from pageable memory and back, in one CUDA graph between copies on one thread or on all."""
    host_x, host_y = torch.from_numpy(x), torch.from_numpy(np.zeros_like(x))
    pinned_x, pinned_y = host_x.pin_memory(), host_y.pin_memory()

    def step(layer: Function) -> None:
        pinned_y.copy_(layer(pinned_x.cuda(non_blocking=True).bfloat16()).float(), non_blocking=True)

    def call(copy: Callable[..., object], arrays: Sequence[object], replay: Call) -> None:
        copy(*arrays[:2])
        replay()
        torch.cuda.synchronize()
        copy(*arrays[2:])

    replays = [capture([partial(step, build())]) for _ in range(rotation)]
    tensors = [pinned_x, host_x, host_y, pinned_y]
    ways = ((np.copyto, [tensor.numpy() for tensor in tensors]), (Tensor.copy_, tensors))
    return min(median_us([partial(call, copy, arrays, r) for r in replays], budget_s=0.15) for copy, arrays in ways)


def matmul(name: str, s: int, resident: bool, lib: Library, options: Options) -> Result:
    rows, cols = WIDTH, HEADS * VALUE
    ws = [Weight(lib, name, rows, cols) for _ in range(copies(rows * cols * FORMATS[name][1] / 8))]
    x, y = placed(activations(s, cols, options.outliers), resident), placed(poisoned(s, rows), resident)
    if resident:
        calls = [lib.bind("pipe_gemm", w.handle, y, x, s) for w in ws]
        us = median_us(calls * (4 if s < 100 else 1), lib.bind("pipe_sync", DEVICE))
    else:
        sizes = (s, cols, rows, DEVICE, FORMATS[name][2])
        us = median_us([lib.bind("matmul", C.byref(w.handle), y, x, w.data, w.scales, w.fmt, *sizes) for w in ws])
    result = Result(us, error(y, f64(x) @ ws[-1].dense().T), bytes=ws[0].bytes, flop=2 * s * rows * cols)
    if not resident:
        result.host = (x.nbytes, y.nbytes)
    elif options.peers and name == "q4":
        rounded = x.bfloat16()
        result.peers["bf16"] = graph_us([partial(bf16_peer(rows, cols), rounded) for _ in ws])
        if s <= MAX_INT4_PEER_ROWS:
            result.peers["int4"] = graph_us([partial(int4_peer(rows, cols), rounded) for _ in ws])
    return result


class Experts:
    def __init__(self, lib: Library, name: str, count: int) -> None:
        shapes = ((HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN))
        self.projections = [[Weight(lib, name, *shape) for _ in range(count)] for shape in shapes]
        self.handles = [(C.c_void_p * count)(*(w.handle for w in p)) for p in self.projections]
        self.bytes = sum(w.bytes for p in self.projections for w in p)

    @staticmethod
    def rotation(lib: Library, name: str, count: int) -> list["Experts"]:
        return [Experts(lib, name, count) for _ in range(copies(3 * WIDTH * HIDDEN * FORMATS[name][1] / 8 * count))]

    def exact(self, index: int, x: Tensor) -> Tensor:
        gate, up, down = (p[index].dense() for p in self.projections)
        return (silu(x @ gate.T) * (x @ up.T)) @ down.T


def experts(name: str, rows: list[int], lib: Library, options: Options) -> Result:
    sets = Experts.rotation(lib, name, len(rows))
    x, y = activations(sum(rows), WIDTH, options.outliers), poisoned(sum(rows), WIDTH)
    if len(rows) == 1:
        us = median_us([lib.bind("expert_mlp", *(p[0].handle for p in e.projections), y, x, rows[0]) for e in sets])
    else:
        us = median_us([lib.bind("expert_group", *e.handles, np.array(rows, np.int32), len(rows), y, x) for e in sets])
    ref = torch.cat([sets[-1].exact(index, part) for index, part in enumerate(f64(x).split(rows))])
    result = Result(us, error(y, ref), bytes=sets[0].bytes, flop=6 * x.size * HIDDEN, host=(x.nbytes, y.nbytes))
    if options.peers and name == "q4":
        timed = partial(round_trip_us, rotation=len(sets), x=x)
        result.peers["bf16"], _ = fastest({
            "looped": lambda: timed(lambda: looped_experts(bf16_peer, rows)),
            "grouped": lambda: timed(lambda: grouped_experts(rows)),
        })  # fmt: skip
        if max(rows) <= MAX_INT4_PEER_ROWS:
            result.peers["int4"] = timed(lambda: looped_experts(int4_peer, rows))
    return result


def moe(s: int, count: int, lib: Library, options: Options) -> Result:
    top_k, sets = 8, Experts.rotation(lib, "q4", count)
    x, y = activations(s, WIDTH, options.outliers), poisoned(s, WIDTH)
    ids = np.stack([rng.permutation(count)[:top_k] for _ in range(s)]).astype(np.int32)
    shares = rng.uniform(0.1, 0.5, ids.shape).astype(np.float32)
    us = median_us([lib.bind("moe", *e.handles, count, ids, shares, top_k, y, x, s) for e in sets])
    ref = sum(f64((shares * (ids == e)).sum(1, keepdims=True)) * sets[-1].exact(e, f64(x)) for e in range(count))
    return Result(us, error(y, ref), bytes=sets[0].bytes, flop=6 * top_k * x.size * HIDDEN, host=(x.nbytes, y.nbytes))


def absorbed(w: Tensor, q: Tensor, latent: Tensor, rope: Tensor) -> Tensor:
    """Causal absorbed attention in the operands' own precision. w is [H, Q+V, K], and q [S, H, Q+R]."""
    s, t = len(q), len(latent)
    folded = torch.cat([torch.einsum("shq,hqk->shk", q[..., :NOPE], w[:, :NOPE]), q[..., NOPE:]], -1)
    scores = folded @ torch.cat([latent, rope], 1).T * (NOPE + ROPE) ** -0.5
    if s > 1:
        future = torch.arange(t, device="cuda") > torch.arange(t - s, t, device="cuda")[:, None, None]
        scores = scores.masked_fill(future, -torch.inf)
    return torch.einsum("shk,hvk->shv", scores.softmax(-1) @ latent, w[:, NOPE:])


def attention(s: int, t: int, resident: bool, lib: Library, options: Options) -> Result:
    """`resident` puts the cache on the device, and with it a batch's queries and results."""
    weight_rows, cache_bytes, queued = HEADS * (NOPE + VALUE), t * (LATENT + ROPE) * 4, resident and s > 1
    count = 1 if s > 1 else min(16, copies(weight_rows * LATENT / 2 + cache_bytes))
    ws = [Weight(lib, "q4", weight_rows, LATENT) for _ in range(count)]
    caches = [[placed(normal(t, width), resident) for width in (LATENT, ROPE)] for _ in ws]
    q, out = placed(normal(s, HEADS, NOPE + ROPE), queued), placed(poisoned(s, HEADS, VALUE), queued)
    sizes = [HEADS, NOPE, ROPE, VALUE, LATENT, t, (NOPE + ROPE) ** -0.5]
    if s > 1:
        entry, sizes = "attention_absorb_batch_dev" if resident else "attention_absorb_batch", [s, *sizes]
    else:
        entry = "attention_absorb_kvdev" if resident else "attention_absorb"
    calls = [lib.bind(entry, w.handle, out, q, *cache, *sizes) for w, cache in zip(ws, caches, strict=True)]
    us = median_us(calls, lib.bind("pipe_sync", DEVICE) if queued else None)
    operands = (ws[-1].dense().view(HEADS, -1, LATENT), f64(q), *map(f64, caches[-1]))
    flop = 2 * HEADS * s * (t - (s - 1) / 2) * (2 * LATENT + ROPE) + 2 * s * weight_rows * LATENT
    result = Result(us, error(out, absorbed(*operands)), MAX_ATTENTION_ERROR, ws[0].bytes + cache_bytes, flop)
    if not queued:
        result.host = (q.nbytes + (0 if resident else cache_bytes), out.nbytes)
    if options.peers and resident:
        result.peers["bf16"] = graph_us([partial(absorbed, *(a.bfloat16() for a in operands)) for _ in ws])
    return result


def upload(lib: Library, _options: Options) -> Result:
    """The time for one matrix of an expert, and the device memory that it takes for each logical byte."""
    w, count = Weight(lib, "q4g64", HIDDEN, WIDTH), 1536
    sources = [w.data.copy() for _ in range(64)]
    handles = [C.c_void_p() for _ in range(count)]
    lib.handles += handles
    rest = (w.scales, w.fmt, WIDTH, HIDDEN, DEVICE, FORMATS["q4g64"][2])
    calls = [lib.bind("tensor_upload_g", C.byref(h), sources[i % len(sources)], *rest) for i, h in enumerate(handles)]

    def free_bytes() -> int:
        free, total = C.c_size_t(), C.c_size_t()
        lib.bind("mem_info", DEVICE, C.byref(free), C.byref(total))()
        return free.value

    before, start = free_bytes(), time.perf_counter()
    for call in calls:
        call()
    torch.cuda.synchronize()
    us = (time.perf_counter() - start) / count * 1e6
    return Result(us, host=(w.bytes, 0), footprint=(before - free_bytes()) / count / w.bytes)


def real_expert(lib: Library, _options: Options) -> Result:
    """A trained layer on its real inputs. The error is that of the worst row."""
    t = load_file(Path(__file__).parent / "data" / "real-expert.safetensors")
    x, y, size = t["x"], poisoned(*t["x"].shape), t["gate"].nbytes
    handles = [lib.upload(t[n], t[n + "_scales"], FORMATS["q4"][0], 2 * t[n].shape[1]) for n in ("gate", "up", "down")]
    us = median_us([lib.bind("expert_mlp", *handles, y, x, len(x))])
    worst = np.max(np.linalg.norm(y - t["y"], axis=1) / np.linalg.norm(t["y"], axis=1))
    return Result(us, float(worst), bytes=3 * size, flop=12 * len(x) * size, host=(x.nbytes, y.nbytes))


UNEVEN = [4, 28, 16, 9, 23, 1, 31, 16] * 8
# Each table's cases: the name, the target in µs, and what runs it.
TABLES: dict[str, list[tuple[str, int, Callable[[Library, Options], Result]]]] = {
    "Device pointers": [
        ("resident gemm q4 S=1", 22, partial(matmul, "q4", 1, True)),
        ("resident gemm q4 S=16", 26, partial(matmul, "q4", 16, True)),
        ("resident gemm q4 S=512", 260, partial(matmul, "q4", 512, True)),
        ("resident gemm q4g64 S=1", 25, partial(matmul, "q4g64", 1, True)),
        ("resident gemm q4g64 S=512", 450, partial(matmul, "q4g64", 512, True)),
        ("resident absorb S=512 T=2048", 1800, partial(attention, 512, 2048, True)),
    ],
    "Host pointers, decode": [
        ("matmul f32 S=1", 155, partial(matmul, "f32", 1, False)),
        ("matmul q8 S=1", 55, partial(matmul, "q8", 1, False)),
        ("matmul q4 S=1", 38, partial(matmul, "q4", 1, False)),
        ("matmul q2 S=1", 32, partial(matmul, "q2", 1, False)),
        ("matmul q4 S=4", 45, partial(matmul, "q4", 4, False)),
        ("expert_mlp q4 S=1", 33, partial(experts, "q4", [1])),
        ("group q8 8x1", 122, partial(experts, "q8", [1] * 8)),
        ("group q4 8x1", 70, partial(experts, "q4", [1] * 8)),
        ("group q4g64 8x1", 80, partial(experts, "q4g64", [1] * 8)),
        ("group q2 8x1", 52, partial(experts, "q2", [1] * 8)),
        ("group q4 24x1..3", 190, partial(experts, "q4", [1, 1, 2, 1, 1, 3] * 4)),
        ("moe q4 S=1", 72, partial(moe, 1, 8)),
        ("real expert", 60, real_expert),
        ("resident absorb T=4096", 45, partial(attention, 1, 4096, True)),
        ("resident absorb T=32768", 110, partial(attention, 1, 32768, True)),
        ("absorb T=4096", 100, partial(attention, 1, 4096, False)),
    ],
    "Host pointers, prefill": [
        ("matmul q4 S=512", 400, partial(matmul, "q4", 512, False)),
        ("expert_mlp q4 S=512", 250, partial(experts, "q4", [512])),
        ("group q4 64x16", 700, partial(experts, "q4", UNEVEN)),
        ("group q4g64 64x16", 800, partial(experts, "q4g64", UNEVEN)),
        ("group q4 32x128", 1200, partial(experts, "q4", [128] * 32)),
        ("moe q4 S=128", 750, partial(moe, 128, 64)),
        ("absorb S=512 T=2048", 1800, partial(attention, 512, 2048, False)),
        ("upload q4g64", 150, upload),
    ],
}


@dataclass
class Ceilings:
    """Rates per µs: of flop for `bf16`, and of bytes for the others."""

    memory: float
    bf16: float
    bus: float
    host_copy: float

    @staticmethod
    def measure() -> "Ceilings":
        side, floats = 8192, 1 << 24
        big, pinned, pageable = torch.randn(1 << 29, device="cuda"), torch.randn(floats).pin_memory(), normal(floats)
        a, b = (torch.randn(side, side, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        send = partial(big[:floats].copy_, pinned, non_blocking=True)
        return Ceilings(
            memory=big.nbytes / graph_us([big.sum] * 4),
            bf16=2 * side**3 / graph_us([lambda: a @ b.T] * 4),
            bus=pinned.nbytes / median_us([send], torch.cuda.synchronize),
            host_copy=pinned.nbytes / median_us([lambda: np.copyto(pinned.numpy(), pageable)]),
        )


def judge(name: str, r: Result, target: float, ceilings: Ceilings) -> dict[str, Any]:
    """Prints a case's row, and returns its figures."""
    floor = max(r.bytes / ceilings.memory, r.flop / ceilings.bf16, max(r.host) / ceilings.bus)
    target += COPY_SHARE * sum(r.host) / ceilings.host_copy
    right = r.error is None or r.error <= r.max_error
    met = right and r.us <= target and (r.footprint is None or r.footprint <= MAX_FOOTPRINT)
    verdict = "met" if met else "missed" if right else "WRONG"
    if r.footprint is not None:
        verdict += f", footprint {r.footprint:.3f}"
    times = (r.us, floor, r.peers.get("int4"), r.peers.get("bf16"))
    print_row(f"`{name}`", *map(time_cell, times), error_cell(r.error), f"{time_cell(target)} {verdict}")
    return {**asdict(r), "floor": floor, "target": target, "met": met}


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("--peers", action="store_true", help="also time PyTorch on int4 and on bf16 weights")
    parser.add_argument("--outliers", action="store_true", help="put four values of 1e4 in each random row of a GEMM")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    args = parser.parse_args()
    tables = {title: [c for c in cases if re.search(args.only, c[0])] for title, cases in TABLES.items()}
    if not any(tables.values()):
        parser.error("no case matches --only")

    device, ceilings = torch.cuda.get_device_name(), Ceilings.measure()
    print(
        f"{device}, PyTorch {torch.__version__}: memory {ceilings.memory / 1e6:.2f} TB/s, "
        f"bf16 {ceilings.bf16 / 1e6:.0f} TFLOP/s, bus {ceilings.bus / 1e3:.1f} GB/s, "
        f"one thread's copy {ceilings.host_copy / 1e3:.1f} GB/s."
    )
    lib, results = Library(args.library), {}
    for title, cases in tables.items():
        if cases:
            print(f"\n## {title}")
            print_header("Call", "µs", "Floor", "PyTorch int4", "PyTorch bf16", "Error", "Target")
        for name, target, run in cases:
            try:
                results[name] = judge(name, run(lib, Options(args.peers, args.outliers)), target, ceilings)
            except Refused as why:
                results[name] = {"met": False}
                print_row(f"`{name}`", f"refused: {why}")
            lib.free_all()
            torch.cuda.empty_cache()
    if args.json:
        args.json.write_text(json.dumps({"device": device, "ceilings": asdict(ceilings), "cases": results}, indent=1))
    return 0 if all(result["met"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
