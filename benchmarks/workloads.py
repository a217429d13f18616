"""Streams of requests whose shapes change from call to call, as a service meets them."""

import csv
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle, product
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

from benchmarks import models
from benchmarks.cases import YOLOV5, speech_feed
from benchmarks.decode_side import decoder_request
from benchmarks.loaders import onnxruntime_runner
from halfstep.ir.feeds import shapes_of

TEXT_REQUESTS, CALIBRATION_SENTENCES, IMAGE_SIZES = 150, 100, 50
SIDES = range(224, 641, 32)
PROMPT_TOKENS, NEW_TOKENS = 32, 600
UTTERANCES, PIPER_LETTERS = 30, 14
"""The second is the id of the first letter among its phonemes."""
QUICK_ROUNDS = 3
"""For a workload that takes seconds. The others get one round."""


@dataclass(frozen=True)
class Traffic:
    model: Path
    requests: list
    rounds: int = 1
    calibration: list | None = None
    """With it, Halfstep's engine is INT8."""
    quantised: Path | None = None
    """What the peers then run."""
    cache: dict = field(default_factory=dict)
    """A decoder's empty cache. Its requests leave the cache out, as each side feeds its own back."""

    @property
    def median_shapes(self):
        """Those of the request of median size."""
        request = sorted(self.requests, key=lambda feed: sum(x.size for x in feed.values()))[len(self.requests) // 2]
        if not self.cache:
            return shapes_of(request)
        past = request["attention_mask"].shape[1] - request["input_ids"].shape[1]
        return shapes_of(request | blank_cache(self.cache, past))


def feeding_back(run, cache):
    """A call that takes a request and gives its outputs, and keeps a decoder's cache from one call to the next."""
    if not cache:
        return run
    cache, sources = dict(cache), {name: name.replace(models.PAST, models.PRESENT) for name in cache}

    def step(request):
        outputs = run(request | cache)
        cache.update({name: outputs[source] for name, source in sources.items()})
        return {"logits": outputs["logits"]}

    return step


def empty_cache(model):
    inputs = [value for value in onnx.load(model).graph.input if value.name.startswith(models.PAST)]
    _, heads, _, width = (dim.dim_value for dim in inputs[0].type.tensor_type.shape.dim)
    return {value.name: np.zeros((1, heads, 0, width), np.float32) for value in inputs}


def blank_cache(cache, length):
    return {name: np.zeros((*x.shape[:2], length, x.shape[3]), x.dtype) for name, x in cache.items()}


def wikitext_prompt(data, count):
    """The start of the first paragraph that is long enough, in SmolLM2's tokens."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokeniser = Tokenizer.from_file(hf_hub_download(models.SMOLLM2_SOURCE, "tokenizer.json"))
    lines = (data / "wikitext/test.txt").read_text(encoding="utf-8-sig").splitlines()
    return next(ids for line in lines if len(ids := tokeniser.encode(line).ids) >= count)[:count]


def generation(options, scratch):
    """ONNX Runtime chooses the tokens beforehand, so that a near tie cannot give the sides different texts."""
    prompt = wikitext_prompt(options.data, PROMPT_TOKENS)
    model = models.model_path(models.SMOLLM2, options.folder, options.random_weights)
    cache, requests = empty_cache(model), [decoder_request(prompt, 0)]
    step = feeding_back(onnxruntime_runner(model, max(options.threads)), cache)
    for past in range(PROMPT_TOKENS, PROMPT_TOKENS + NEW_TOKENS)[: options.requests]:
        requests.append(decoder_request([step(requests[-1])["logits"][0, -1].argmax()], past))
    return Traffic(model, requests, cache=cache)


def sentences(most, int8, options, scratch):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokeniser = Tokenizer.from_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json"))
    tokeniser.enable_padding()  # To the longest of a request, where the file says 128.

    def read(name):
        with (options.data / "sst2" / name).open(encoding="utf-8-sig", newline="") as file:
            return [row["sentence"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]

    def feed(texts):
        rows = tokeniser.encode_batch(texts)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(row, field) for row in rows], np.int64) for name, field in fields.items()}

    rng, texts = np.random.default_rng(0), read("dev.tsv")
    requests = [feed(rng.choice(texts, rng.integers(1, most + 1)).tolist()) for _ in range(TEXT_REQUESTS)]
    model = models.model_path(models.MINILM, options.folder)
    rounds = QUICK_ROUNDS if most <= 2 else 1
    if not int8:
        return Traffic(model, requests, rounds)
    calibration = [feed([text]) for text in read("calib.tsv")[:CALIBRATION_SENTENCES]]
    quantised = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    return Traffic(model, requests, rounds, calibration, quantised)


def clips(options, scratch):
    requests = [speech_feed(path) for path in sorted((options.data / "speech").glob("*/*.wav"))]
    return Traffic(models.model_path("wav2vec2", options.folder, options.random_weights), requests)


def utterances(options, scratch):
    """Each character stands for a phoneme, with Piper's blank between them. Its noise is off."""
    from huggingface_hub import hf_hub_download

    def feed(text):
        ids = np.int64([[1, *(each for letter in text for each in (0, PIPER_LETTERS + ord(letter) % 26)), 0, 2]])
        return {"input": ids, "input_lengths": np.int64([ids.size]), "scales": np.float32([0, 1, 0])}

    lines = (options.data / "sst2/dev.tsv").read_text().splitlines()[1 : 1 + UTTERANCES]
    model = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    return Traffic(Path(model), [feed(max(line.split("\t"), key=len)) for line in lines])


def photos(options, scratch):
    def feed(path, size):
        with Image.open(path) as image:
            pixels = np.asarray(image.convert("RGB").resize(size), np.float32) / 255
        return {"images": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}

    sizes = np.random.default_rng(0).permutation(list(product(SIDES, SIDES)))[:IMAGE_SIZES].tolist()
    files = cycle(sorted((options.data / "coco/val").glob("*.jpg")))
    onnx.save(without_grids(onnx.load(options.data / "models" / f"{YOLOV5}.onnx")), scratch / "free.onnx")
    requests = [feed(path, size) for path, size in zip(files, sizes, strict=False)]
    return Traffic(scratch / "free.onnx", requests, QUICK_ROUNDS)


def without_grids(model):
    """A YOLO up to its last convolutions, with a free height and width."""
    reshaped = {node.input[0] for node in model.graph.node if node.op_type == "Reshape"}
    heads = [node.output[0] for node in model.graph.node if node.op_type == "Conv" and node.output[0] in reshaped]
    model = onnx.utils.Extractor(onnx.shape_inference.infer_shapes(model)).extract_model(["images"], heads)
    del model.graph.value_info[:]
    for number, value in enumerate([*model.graph.input, *model.graph.output]):
        height, width = value.type.tensor_type.shape.dim[2:]
        height.dim_param, width.dim_param = f"height{number}", f"width{number}"
    return model


WORKLOADS = {
    "minilm-2": partial(sentences, 2, False),
    "minilm-32": partial(sentences, 32, False),
    "minilm-2-int8": partial(sentences, 2, True),
    "minilm-32-int8": partial(sentences, 32, True),
    models.SMOLLM2: generation,
    "wav2vec2": clips,
    "piper": utterances,
    YOLOV5: photos,
}
