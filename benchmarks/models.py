"""Export the large benchmark models from Hugging Face into a cache folder."""

import argparse
import os
import re
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks import taggers
from benchmarks.random_weights import randomised, with_real_statistics
from halfstep.cache import cache_folder
from halfstep.files import atomic_write

MINILM, MINILM_FUSED, MINILM_4BIT = MINILMS = "minilm", "minilm.fused", "minilm.4bit"
SMOLLM2, SMOLLM2_SOURCE = "smollm2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_LAST = "smollm2.last"
"""It gives the logits of the last position only, which is all that generation reads."""
SMOLLM2_4BIT, SMOLLM2_LAST_4BIT = "smollm2.4bit", "smollm2.last.4bit"
WHISPER_ENCODER, WHISPER_DECODER = WHISPERS = "whisper_tiny.encoder", "whisper_tiny.decoder"
WHISPER_SOURCE = "openai/whisper-tiny"
PAST, PRESENT = "past_key_values", "present"
DYNAMO_SUFFIX = ".dynamo"


def resnet50(pretrained):
    from transformers import ResNetConfig, ResNetForImageClassification

    if pretrained:
        return ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return randomised(ResNetForImageClassification, ResNetConfig(num_labels=1000))


def vit_b(pretrained):
    from transformers import ViTConfig, ViTForImageClassification

    if pretrained:
        return ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return randomised(ViTForImageClassification, ViTConfig(num_labels=1000))


def distilbert(pretrained):
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    if pretrained:
        return DistilBertForSequenceClassification.from_pretrained(
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        )
    return randomised(DistilBertForSequenceClassification, DistilBertConfig())


def bert_base(pretrained):
    from transformers import BertConfig, BertModel

    if pretrained:
        return BertModel.from_pretrained("google-bert/bert-base-uncased")
    return randomised(BertModel, BertConfig())


def dinov2(pretrained):
    from transformers import Dinov2Config, Dinov2Model

    if pretrained:
        return Dinov2Model.from_pretrained("facebook/dinov2-small")
    return randomised(Dinov2Model, Dinov2Config(hidden_size=384, num_attention_heads=6))


def wav2vec2(pretrained):
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    if pretrained:
        return Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return randomised(Wav2Vec2ForCTC, Wav2Vec2Config())


def detr(pretrained):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    if not pretrained:
        return randomised(DetrForObjectDetection, config)
    checkpoint = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
    weights = {rename_timm_key(key): value for key, value in checkpoint.items()}
    model, loaded = DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, output_loading_info=True
    )
    if loaded["missing_keys"]:
        raise RuntimeError(f"The DETR checkpoint lacks {sorted(loaded['missing_keys'])[:5]}")
    return model


def deformable_detr(pretrained):
    """Always random: it is used for timing and agreement only."""
    from transformers import DeformableDetrConfig, DeformableDetrForObjectDetection, ResNetConfig

    backbone = ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = DeformableDetrConfig(
        backbone_config=backbone, two_stage=True, with_box_refine=True, num_labels=91, disable_custom_kernels=True
    )
    return randomised(DeformableDetrForObjectDetection, config)


def from_timm(name, pretrained):
    import timm
    import torch

    class Classifier(torch.nn.Module):
        def __init__(self, name):
            super().__init__()
            self.model = timm.create_model(name, pretrained=pretrained)

        def forward(self, pixel_values):
            return {"logits": self.model(pixel_values)}

    return Classifier(name) if pretrained else with_real_statistics(randomised(Classifier, name), (3, 224, 224))


def yolov5n_640(pretrained):
    """Always random."""
    from benchmarks.yolov5 import YoloV5n

    return with_real_statistics(randomised(YoloV5n, 640), (3, 640, 640))


def from_module(module, name, pretrained):
    """Always random."""
    return getattr(import_module(f"benchmarks.{module}"), name)()


def smollm2(pretrained):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    if pretrained:
        return LlamaForCausalLM.from_pretrained(SMOLLM2_SOURCE, dtype=torch.float32)
    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100000.0},
        tie_word_embeddings=True,
    )
    return randomised(LlamaForCausalLM, config)


def whisper_tiny(pretrained):
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    if pretrained:
        return WhisperForConditionalGeneration.from_pretrained(WHISPER_SOURCE, dtype=torch.float32)
    return randomised(WhisperForConditionalGeneration, WhisperConfig())


def rename_timm_key(key):
    """The checkpoint names its backbone's weights as timm does; this gives transformers' name."""
    parts = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    key = re.sub(r"\.model\.(conv|bn)1\.", lambda m: f".model.embedder.embedder.{parts[m[1]]}.", key)
    key = re.sub(r"\.layer(\d)\.(\d+)\.", lambda m: f".encoder.stages.{int(m[1]) - 1}.layers.{m[2]}.", key)
    key = re.sub(r"\.(conv|bn)(\d)\.", lambda m: f".layer.{int(m[2]) - 1}.{parts[m[1]]}.", key)
    return re.sub(r"\.downsample\.(\d)\.", lambda m: f".shortcut.{parts[m[1]]}.", key)


@dataclass(frozen=True)
class Recipe:
    make: Callable
    inputs: tuple[str, ...]
    shape: tuple[int, ...]
    """Of one sample, for every input."""
    outputs: tuple[str, ...]
    free: tuple[str, ...] = ("batch",)
    """Names of the leading dimensions that stay free."""


IMAGE, TEXT = ("pixel_values",), ("input_ids", "attention_mask")
TIMM_NAMES = {
    "convnext_t": "convnext_tiny",
    "swin_t": "swin_tiny_patch4_window7_224",
    "efficientnet_b0": "efficientnet_b0",
    "mobilenetv3_l": "mobilenetv3_large_100",
}
FEATURES, LOGITS, RESULT = ("features",), ("logits",), ("result",)
"""A model of `FEATURES` takes one tensor and gives one, where the others take and give them by name."""
ARCHITECTURES = {
    "convnext": (IMAGE, (3, 224, 224), LOGITS),
    "swin": (IMAGE, (3, 224, 224), LOGITS),
    "segformer_b0": (IMAGE, (3, 512, 512), LOGITS),
    "mobilevit_s": (IMAGE, (3, 256, 256), LOGITS),
    "hifigan": (FEATURES, (63, 80), RESULT, ("batch", "frames")),
    "unet3d": (FEATURES, (1, 48, 48, 48), RESULT),
}
OTHER_ARCHITECTURES = {
    "vae_decoder": (FEATURES, (4, 32, 32), RESULT),
    "super_resolution": (FEATURES, (3, 96, 96), RESULT),
    "style_transfer": (FEATURES, (3, 192, 192), RESULT),
    "shufflenet_v2": (FEATURES, (3, 224, 224), RESULT),
    "densenet121": (FEATURES, (3, 224, 224), RESULT),
    "regnet_y": (IMAGE, (3, 224, 224), LOGITS),
    "conformer": (FEATURES, (1000, 80), RESULT),
}
RECIPES = {
    "resnet50": Recipe(resnet50, IMAGE, (3, 224, 224), ("logits",)),
    "vit_b": Recipe(vit_b, IMAGE, (3, 224, 224), ("logits",)),
    "distilbert": Recipe(distilbert, TEXT, (128,), ("logits",), ("batch", "sequence")),
    "detr": Recipe(detr, IMAGE, (3, 480, 640), ("logits", "pred_boxes")),
    "deformable_detr": Recipe(deformable_detr, IMAGE, (3, 544, 960), ("logits", "pred_boxes"), ()),
    "bert_base": Recipe(bert_base, TEXT, (128,), ("last_hidden_state",), ("batch", "sequence")),
    "dinov2": Recipe(dinov2, IMAGE, (3, 224, 224), ("last_hidden_state", "pooler_output")),
    "wav2vec2": Recipe(wav2vec2, ("input_values",), (16000,), ("logits",), ("batch", "samples")),
    **{name: Recipe(partial(from_timm, at), IMAGE, (3, 224, 224), ("logits",)) for name, at in TIMM_NAMES.items()},
    "yolov5n_640": Recipe(yolov5n_640, IMAGE, (3, 640, 640), ("predictions",)),
    **{
        name: Recipe(partial(from_module, module, name), *rest)
        for module, table in (("architectures", ARCHITECTURES), ("other_architectures", OTHER_ARCHITECTURES))
        for name, rest in table.items()
    },
}
DECODERS = (SMOLLM2, SMOLLM2 + DYNAMO_SUFFIX, SMOLLM2_LAST)
FOUR_BIT_DECODERS = {SMOLLM2_4BIT: SMOLLM2, SMOLLM2_LAST_4BIT: SMOLLM2_LAST}
GENERATIVE = (*DECODERS, *FOUR_BIT_DECODERS, *WHISPERS)
NAMES = [*RECIPES, *MINILMS, *(name + DYNAMO_SUFFIX for name in RECIPES), *GENERATIVE, *taggers.GATES]
INT8_ACCURACY_LEVEL = 4
"""With it, MatMulNBits quantises its activations to INT8, which is its fastest way."""


def export(recipe, pretrained, dynamo):
    import torch

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = recipe.make(pretrained)

        def forward(self, *inputs):
            if recipe.inputs == FEATURES:
                return (self.model(*inputs),)
            result = self.model(**dict(zip(recipe.inputs, inputs, strict=True)))
            return tuple(result[name] for name in recipe.outputs)

    # The default exporter fixes a dimension whose example size is 1.
    shape = (2 if dynamo and recipe.free else 1, *recipe.shape)
    module = Exported().eval()
    if recipe.inputs == TEXT:
        example = (torch.randint(1000, 20000, shape), torch.ones(shape, dtype=torch.int64))
        example[1][:, -1] = 0  # With nothing masked, transformers leaves the mask out.
    else:
        example = (torch.randn(shape),)
    names = {"input_names": list(recipe.inputs), "output_names": list(recipe.outputs)}
    axes = dict(enumerate(recipe.free))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = ((axes,) * len(example),) if axes else None
            program = torch.onnx.export(module, example, dynamic_shapes=shapes, verbose=False, **names)
            return with_clip_bounds(program).model_proto
        return traced(module, example, dynamic_axes=dict.fromkeys(recipe.inputs, axes), **names)


def export_decoder(model, dynamo, last_only=False):
    """One graph for the prompt and for each later token, with the names that Optimum gives its inputs and outputs."""
    import torch

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            input_ids, attention_mask, position_ids, *past = inputs
            cache = cache_of(past, model.config)
            result = self.model(
                input_ids, attention_mask, position_ids, cache, use_cache=True, logits_to_keep=int(last_only)
            )
            return result.logits, *tensors_of(cache)

    config, (batch, sequence, past) = model.config, (2, 5, 7)
    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    example = (
        torch.randint(config.vocab_size, (batch, sequence)),
        torch.ones(batch, past + sequence, dtype=torch.int64),
        torch.arange(past, past + sequence).repeat(batch, 1),
        *(torch.randn(batch, config.num_key_value_heads, past, config.head_dim) for _ in parts),
    )
    example[1][:, 0] = 0  # With nothing masked, transformers leaves the mask out.
    tokens = {0: "batch", 1: "sequence"}
    inputs = {"input_ids": tokens, "attention_mask": {0: "batch", 1: "total"}, "position_ids": tokens}
    inputs |= {f"{PAST}.{part}": {0: "batch", 2: "past"} for part in parts}
    outputs = {"logits": {0: "batch"} if last_only else tokens}
    outputs |= {f"{PRESENT}.{part}": {0: "batch", 2: "total"} for part in parts}
    module, names = Exported().eval(), {"input_names": list(inputs), "output_names": list(outputs)}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        if dynamo:
            shapes = (tuple(inputs.values()),)
            return torch.onnx.export(module, example, dynamic_shapes=shapes, verbose=False, **names).model_proto
        return traced(module, example, dynamic_axes=inputs | outputs, **names)


def cache_of(tensors, config):
    """From each layer's keys and then its values."""
    from transformers import DynamicCache

    cache = DynamicCache(config=config)
    for layer, keys, values in zip(cache.layers, tensors[::2], tensors[1::2], strict=True):
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    return cache


def tensors_of(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def whisper_parts(config, prefix, side):
    return [f"{prefix}.{layer}.{side}.{part}" for layer in range(config.decoder_layers) for part in ("key", "value")]


def export_whisper_encoder(model):
    """It ends with the keys and values of the decoder's cross-attention, named as the decoder takes them."""
    import torch

    config = model.config

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model.model

        def forward(self, input_features):
            hidden = self.model.encoder(input_features).last_hidden_state
            attentions = [layer.encoder_attn for layer in self.model.decoder.layers]
            heads = (-1, config.max_source_positions, config.decoder_attention_heads, attentions[0].head_dim)
            projections = [projection for each in attentions for projection in (each.k_proj, each.v_proj)]
            return tuple(projection(hidden).view(heads).transpose(1, 2) for projection in projections)

    example = (torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions),)
    names = {"input_names": ["input_features"], "output_names": whisper_parts(config, PAST, "encoder")}
    axes = {name: {0: "batch"} for group in names.values() for name in group}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return traced(Exported().eval(), example, dynamic_axes=axes, **names)


def export_whisper_decoder(model):
    """With the names of Optimum's decoder_with_past_model.onnx. It takes the first tokens too, with an empty cache."""
    import torch
    from transformers import EncoderDecoderCache

    config, (batch, sequence, past) = model.config, (2, 5, 7)
    own, crossed = (whisper_parts(config, PAST, side) for side in ("decoder", "encoder"))

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, *tensors):
            cache = EncoderDecoderCache(cache_of(tensors[: len(own)], config), cache_of(tensors[len(own) :], config))
            unread = torch.zeros(1, 1, config.d_model)  # It only switches cross-attention on.
            hidden = self.model.model.decoder(input_ids, None, unread, cache, use_cache=True).last_hidden_state
            return self.model.proj_out(hidden), *tensors_of(cache.self_attention_cache)

    heads = config.decoder_attention_heads
    lengths = [past] * len(own) + [config.max_source_positions] * len(crossed)
    example = (
        torch.randint(config.vocab_size, (batch, sequence)),
        *(torch.randn(batch, heads, length, config.d_model // heads) for length in lengths),
    )
    tokens = {0: "batch", 1: "sequence"}
    inputs = {"input_ids": tokens} | {name: {0: "batch", 2: "past"} for name in own}
    inputs |= {name: {0: "batch"} for name in crossed}
    outputs = {"logits": tokens} | {
        name: {0: "batch", 2: "total"} for name in whisper_parts(config, PRESENT, "decoder")
    }
    names = {"input_names": list(inputs), "output_names": list(outputs)}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        return traced(Exported().eval(), example, dynamic_axes=inputs | outputs, **names)


def with_clip_bounds(program):
    """ONNX Script's optimiser drops a Clip's bounds from the initializers when two Clips read one tensor."""
    graph = program.model.graph
    for value in [value for node in graph if node.op_type == "Clip" for value in node.inputs[1:]]:
        if value is not None and value.producer() is None and value.name not in graph.initializers:
            graph.register_initializer(value)
    return program


def traced(module, example, **options):
    import io

    import onnx
    import torch

    buffer = io.BytesIO()
    torch.onnx.export(module, example, buffer, dynamo=False, opset_version=17, **options)
    model = onnx.load_from_string(buffer.getvalue())
    narrow_float64(model.graph)
    return model


def narrow_float64(graph):
    """Tracing leaves float64 grids in Deformable DETR, which ONNX Runtime rejects."""
    from onnx import TensorProto, numpy_helper

    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in attributes:
        if attribute.name == "to" and attribute.i == TensorProto.DOUBLE:
            attribute.i = TensorProto.FLOAT
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == TensorProto.DOUBLE:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("float32"), tensor.name))


def fused_by_onnxruntime(path):
    """The optimiser's own fusions only. ONNX Runtime's session does its other rewrites when it loads the model."""
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(str(path), "bert", opt_level=0)
    fused.topological_sort()
    return with_microsoft_opset(fused.model)


def with_4bit_weights(path, accuracy_level=None):
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(path), block_size=32, is_symmetric=True, accuracy_level=accuracy_level)
    quantiser.process()
    quantiser.model.topological_sort()
    return with_microsoft_opset(quantiser.model.model)


def with_microsoft_opset(model):
    if all(opset.domain != "com.microsoft" for opset in model.opset_import):
        model.opset_import.add(domain="com.microsoft", version=1)
    return model


def export_path(name, folder, random_weights):
    return Path(folder, "random" if random_weights else "", f"{name}.onnx")


def model_path(name, folder, random_weights=False):
    """The model's file, exported now if it is missing."""
    path = export_path(name, folder, random_weights)
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    if name == MINILM:
        from huggingface_hub import hf_hub_download

        download = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        with download.open("rb") as source, atomic_write(path) as file:
            shutil.copyfileobj(source, file)
        return path
    dynamo = name.endswith(DYNAMO_SUFFIX)
    if name in MINILMS:
        rewrite = fused_by_onnxruntime if name == MINILM_FUSED else with_4bit_weights
        model = rewrite(model_path(MINILM, folder, random_weights))
    elif name in taggers.GATES:
        model = taggers.tagger(name)
    elif name in DECODERS:
        model = export_decoder(smollm2(not random_weights), dynamo, name == SMOLLM2_LAST)
    elif name in FOUR_BIT_DECODERS:
        model = with_4bit_weights(model_path(FOUR_BIT_DECODERS[name], folder, random_weights), INT8_ACCURACY_LEVEL)
    elif name in WHISPERS:
        exporter = export_whisper_encoder if name == WHISPER_ENCODER else export_whisper_decoder
        model = exporter(whisper_tiny(not random_weights))
    else:
        model = export(RECIPES[name.removesuffix(DYNAMO_SUFFIX)], not random_weights, dynamo)
    with atomic_write(path) as file:
        file.write(model.SerializeToString())
    return path


def add_folder_options(parser):
    folder = os.environ.get("HALFSTEP_MODELS") or cache_folder() / "models"
    parser.add_argument("--folder", type=Path, default=folder, help="where exports are kept (HALFSTEP_MODELS)")
    parser.add_argument("--random-weights", action="store_true", help="build from configurations, with no network")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NAMES)}")
    add_folder_options(parser)
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    for name in options.names or [name for name in NAMES if name not in MINILMS or not options.random_weights]:
        print(model_path(name, options.folder, options.random_weights), flush=True)


if __name__ == "__main__":
    main()
