"""Race a Llama's decoding on an NVIDIA GPU: FP16 against torch.compile with a static cache, and INT4 against FP16.

Each entrant is prepared in a process of its own, side by side. With the GPU otherwise idle, each is then checked
against PyTorch in FP32, and timed in interleaved rounds. Needs transformers.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from pathlib import Path

import numpy as np

from benchmarks.models import export_decoder
from halfstep.build.pipeline import Builder
from halfstep.ir.nibbles import UINT4
from halfstep.layers.tensor import U8
from halfstep.quantize.apply import apply_plan
from halfstep.quantize.block_rounding import Grid, round_in_blocks
from halfstep.runtime.compiler import Compiler
from halfstep.runtime.engine import Engine
from halfstep.runtime.file import EngineFile, Metadata, read_engine_file
from halfstep.runtime.target import Target

LLAMA_3_2_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
NARROW = {"vocab_size": 1024, "hidden_size": 32, "intermediate_size": 64}
"""Sizes that reach an exported graph only through its weights. The planner takes no fewer tokens for a vocabulary."""
PRECISIONS, PEERS = ("fp16", "int4"), ("torch.compile", "torch.compile.tuned")
OVER_PEER, OVER_FP16 = 1.3, 1.5
MOST_ERROR = 2e-2
BLOCK, CHECKED_EVERY = 32, 20


@dataclass(frozen=True)
class Race:
    config: dict
    prompt: int
    tokens: int
    torch_device: str = "cuda"

    @property
    def length(self):
        return self.prompt + self.tokens

    def text(self):
        import torch

        ids = np.random.default_rng(0).integers(self.config["vocab_size"], size=(1, self.length))
        return torch.from_numpy(ids).to(self.torch_device)


def llama(config, device):
    """With random weights that both FP16 and INT4 hold exactly, so that every entrant has the same right answer."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(**config)).eval()
        for weights in model.parameters():
            if weights.ndim == 1:
                weights.uniform_(0.5, 1.5).copy_(weights.half())
                continue
            blocks = weights.view(-1, BLOCK)
            levels = (7.5 + 2.5 * torch.randn_like(blocks)).round().clamp(0, 15)
            levels[:, :2] = torch.tensor([0, 15])
            levels[::2] = 15 - levels[::2]
            step = 2.0 ** round(math.log2(weights.shape[1] ** -0.5 / 150))
            scales, zero_points = (torch.randint(*span, (len(blocks), 1)) for span in ((32, 64), (7, 9)))
            blocks.copy_((levels - zero_points) * scales * step)
    return model


def forms_of(narrow, wide):
    """Each array that an engine may make of a narrow parameter, with a function that gives the wide one's."""
    import torch

    def floats(weights, dtype, turn):
        return turn(weights.to(dtype).cpu().numpy())

    def in_blocks(part, dtype):
        """The levels, the scales or the zero points. Blocks of 8 bits get the same ones as blocks of 4."""
        blocks = wide.view(len(wide), -1, BLOCK)
        lowest, highest = torch.aminmax(blocks, dim=2, keepdim=True)
        scales = (highest - lowest) / 15
        if part == "scales":
            return scales[..., 0].cpu().numpy().astype(dtype)
        levels = ((blocks if part == "levels" else 0) - lowest) / scales
        return levels.flatten(1).round().to(torch.uint8).cpu().numpy().view(dtype)

    for form in product((torch.float32, torch.float16), (np.asarray, np.transpose)):
        yield floats(narrow, *form), partial(floats, wide, *form)
    for levels in (UINT4, U8) if narrow.ndim == 2 else ():
        for part, array in round_in_blocks(narrow.numpy().T, Grid(levels, BLOCK))._asdict().items():
            yield array, partial(in_blocks, part, array.dtype)


def engine_of(race, precision):
    """Exporting and building a billion weights takes minutes, so a narrow engine is built and given the wide weights.

    Its tactics are those by rule.
    """

    def key(array):
        return array.shape, array.dtype, np.asarray(array).tobytes()

    narrow, wide = llama(race.config | NARROW, "cpu"), llama(race.config, race.torch_device)
    builder = Builder.of(read_engine_file(export_decoder(narrow, dynamo=False, last_only=True)), Target("cuda"), {})
    graph = apply_plan(builder.graph, builder.planner(None).plan(precision))
    forms = chain.from_iterable(map(forms_of, narrow.parameters(), wide.parameters()))
    makers = {key(array): make for array, make in forms}
    constants = {name: makers.get(key(array), partial(np.asarray, array))() for name, array in graph.constants.items()}
    logits, *caches = graph.outputs
    logits = replace(logits, shape=(*logits.shape[:-1], race.config["vocab_size"]))
    graph = replace(graph, constants=constants, outputs=(logits, *caches))
    return Engine(Compiler(EngineFile(graph, Metadata(precision=precision)), builder.target), None)


def expected_logits(race):
    return llama(race.config, race.torch_device)(race.text()).logits[0, race.prompt - 1 :: CHECKED_EVERY].cpu().numpy()


class Entrant:
    """`step` takes the tokens from a position on, and gives the last one's logits and the likeliest next token."""

    def __init__(self, race):
        import torch

        self.race, self.text = race, race.text()
        self.positions = torch.arange(race.length, device=race.torch_device)[None]

    def logits(self):
        """After the prompt, and now and then as the rest of the text follows token by token."""
        self.reset()
        prompt = self.race.prompt
        found = [self.step(self.text[:, :prompt], 0)[0].float().cpu().numpy()]
        for at in range(prompt, self.race.length):
            logits, _ = self.step(self.text[:, at : at + 1].clone(), at)
            if (at + 1 - prompt) % CHECKED_EVERY == 0:
                found.append(logits.float().cpu().numpy())
        return np.concatenate(found)

    def seconds(self):
        """Of the prompt, and of the greedy tokens after it. Tokens stay on the GPU, and only the last is awaited."""
        self.reset()
        self.text[0, 0].item()
        started = time.perf_counter()
        _, token = self.step(self.text[:, : self.race.prompt], 0)
        token.item()
        prompted = time.perf_counter()
        for at in range(self.race.prompt, self.race.length):
            _, token = self.step(token, at)
        token.item()
        return prompted - started, time.perf_counter() - prompted


class Ours(Entrant):
    def __init__(self, race, precision):
        import torch

        super().__init__(race)
        self.engine = engine_of(race, precision)
        self.context, self.mask = self.engine.context(), torch.ones_like(self.positions)

    def reset(self):
        self.context.reset()

    def step(self, ids, at):
        end = at + ids.shape[1]
        feed = {"input_ids": ids, "attention_mask": self.mask[:, :end], "position_ids": self.positions[:, at:end]}
        logits = self.context.run(feed)["logits"][:, 0]
        return logits, logits.argmax(1, keepdim=True)


class Peer(Entrant):
    """The cache is no longer than the text. When `is_tuned`, Inductor writes and tunes its own kernels for one row."""

    def __init__(self, race, is_tuned):
        import torch
        from torch._inductor import config
        from transformers import StaticCache

        super().__init__(race)
        config.coordinate_descent_tuning = is_tuned
        self.model = llama(race.config, race.torch_device)
        for weights in self.model.parameters():  # The rotary frequencies stay in FP32, as when a checkpoint is loaded.
            weights.data = weights.data.half()
        self.cache = StaticCache(self.model.config, max_cache_len=-(-race.length // 16) * 16)
        self.compiled = torch.compile(self.forward, mode="reduce-overhead", fullgraph=True, dynamic=False)
        self.token, self.position = self.text[:, :1].clone(), self.positions[:, :1].clone()
        for each in (self.token, self.position):
            torch._dynamo.mark_static_address(each)

    def reset(self):
        self.cache.reset()

    def forward(self, ids, positions):
        logits = self.model(ids, position_ids=positions, past_key_values=self.cache, logits_to_keep=1).logits[:, 0]
        return logits, logits.argmax(1, keepdim=True)

    def step(self, ids, at):
        if ids.shape[1] > 1:
            return self.forward(ids, self.positions[:, at : at + ids.shape[1]])
        return self.compiled(self.token.copy_(ids), self.position.fill_(at))


_entrant = None


def prepare(race, name):
    """In the entrant's own process. Gives the seconds that it took, and its logits."""
    global _entrant
    started = time.perf_counter()
    _entrant = Ours(race, name) if name in PRECISIONS else Peer(race, name == PEERS[1])
    logits = _entrant.logits()
    _entrant.seconds()
    return time.perf_counter() - started, logits


def turn():
    return _entrant.seconds()


def gpu_name():
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"


def run_race(race, names, rounds, patience):
    """A row for each entrant that was ready in time."""
    deadline, context, rows = time.monotonic() + patience, multiprocessing.get_context("spawn"), {}
    with ExitStack() as stack:
        pools = {name: stack.enter_context(context.Pool(1)) for name in names}
        pending = {name: pool.apply_async(prepare, (race, name)) for name, pool in pools.items()}
        expected, card = expected_logits(race), gpu_name()
        for name, result in pending.items():
            try:
                seconds, logits = result.get(max(deadline - time.monotonic(), 0))
            except Exception as error:
                print(f"FAILED {name}: {type(error).__name__}", str(error.__cause__ or error)[-2000:], flush=True)
                pools[name].terminate()
                continue
            errors = np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)
            rows[name] = {"card": card, "error": float(errors.max()), "preparing_seconds": seconds, "rounds": []}
        ready = list(rows)
        for number in range(rounds):
            for name in np.roll(ready, number):
                rows[name]["rounds"].append(pools[name].apply(turn))
    for row in rows.values():
        prompts, decodings = zip(*row["rounds"], strict=True)
        row["prompt_ms"] = 1000 * statistics.median(prompts)
        row["ms_per_token"] = 1000 * statistics.median(decodings) / race.tokens
    return rows


def speedups(rows):
    """Each entrant with its rival, which for FP16 is the faster peer, and its target."""
    peer = min((name for name in PEERS if name in rows), key=lambda name: rows[name]["ms_per_token"], default=None)
    for name, rival, target in (("fp16", peer, OVER_PEER), ("int4", "fp16", OVER_FP16)):
        if name in rows and rival in rows:
            yield name, rival, rows[rival]["ms_per_token"] / rows[name]["ms_per_token"], target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entrants", nargs="+", choices=PRECISIONS + PEERS, default=PRECISIONS + PEERS)
    parser.add_argument("--config", type=json.loads, default={}, help="JSON that amends Llama-3.2-1B's configuration")
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--patience", type=float, default=1800, help="seconds, after which an unready entrant fails")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    options = parser.parse_args()

    race = Race(LLAMA_3_2_1B | options.config, options.prompt, options.tokens)
    rows = run_race(race, options.entrants, options.rounds, options.patience)
    is_met = len(rows) == len(options.entrants)
    for name, row in rows.items():
        is_met &= (is_right := row["error"] <= MOST_ERROR)
        line = "{name:20} {ms_per_token:.3f} ms a token, prompt {prompt_ms:.2f} ms, error {error:.1e}{wrong}, "
        line += "prepared in {preparing_seconds:.0f} s, {card}"
        print(line.format(name=name, wrong="" if is_right else " WRONG", **row))
    for name, rival, speedup, target in speedups(rows):
        is_met &= speedup >= target
        print(f"{name} is {speedup:.2f}x {rival} (target {target}): {'met' if speedup >= target else 'missed'}")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
