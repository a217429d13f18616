"""llama.cpp as a peer: its Q4_0 file of a Llama from Hugging Face, and its own timing of that file."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

_TENSOR_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def write_q4(source, pre_tokenizer, programs, path):
    """With the defaults of `llama-quantize`."""
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        write_gguf(source, pre_tokenizer, floats := Path(scratch, "f32.gguf"))
        subprocess.run([programs / "llama-quantize", floats, path, "Q4_0"], check=True, capture_output=True)


def write_gguf(source, pre_tokenizer, path):
    """In FP32. llama.cpp's converter is a script in its repository, which its packages leave out."""
    import gguf
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    tokenizer = json.loads(Path(hf_hub_download(source, "tokenizer.json")).read_text(encoding="utf-8"))
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)

    for name, parameter in model.named_parameters():
        weights = parameter.detach().numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers a head's two halves.
            weights = weights.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2)
        for theirs, ours in _TENSOR_NAMES.items():
            name = name.replace(theirs, ours)
        writer.add_tensor(name, weights.reshape(parameter.shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def timed(path, programs, threads, prompt, repeats, tokens, flash_attention):
    """The least seconds for a prompt, the seconds for the tokens after it, and the peak of resident memory in MB."""
    common = [programs / "llama-bench", "-m", path, "-o", "json", "-t", threads, "-fa", int(flash_attention)]
    prompt_s, _ = _seconds([*common, "-p", prompt, "-n", 0, "-r", repeats])
    return prompt_s, *_seconds([*common, "-p", 0, "-n", tokens, "-d", prompt, "-r", 1])


def _seconds(command):
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
    (result,) = json.loads(printed)
    return min(result["samples_ns"]) / 1e9, usage.ru_maxrss * 1024 / 1e6
