"""Small checkpoints, written as other programs write them."""

import json

import torch
from safetensors.torch import save_file

HIDDEN, RANK, HEADS, K = 136, 160, 8, 16
LAYER = 2
CONFIG = {
    "model_type": "deepseek_v4",
    "hidden_size": HIDDEN,
    "q_lora_rank": RANK,
    "index_n_heads": HEADS,
    "index_topk": K,
    "num_attention_heads": 2,
    "o_groups": 2,
    "o_lora_rank": 24,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 0, 4, 128, 0],
    "max_position_embeddings": 4096,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}

# DeepSeek's name, transformers' name and the shape.
TENSORS = [
    ("wq_a.weight", "q_a_proj.weight", (RANK, HIDDEN)),
    ("q_norm.weight", "q_a_norm.weight", (RANK,)),
    ("wq_b.weight", "q_b_proj.weight", (1024, RANK)),
    ("wkv.weight", "kv_proj.weight", (512, HIDDEN)),
    ("kv_norm.weight", "kv_norm.weight", (512,)),
    ("wo_a.weight", "o_a_proj.weight", (48, 512)),
    ("wo_b.weight", "o_b_proj.weight", (HIDDEN, 48)),
    ("attn_sink", "sinks", (2,)),
    ("compressor.wkv.weight", "compressor.kv_proj.weight", (1024, HIDDEN)),
    ("compressor.wgate.weight", "compressor.gate_proj.weight", (1024, HIDDEN)),
    ("compressor.ape", "compressor.position_bias", (4, 1024)),
    ("compressor.norm.weight", "compressor.kv_norm.weight", (512,)),
    ("indexer.compressor.wkv.weight", "compressor.indexer.kv_proj.weight", (256, HIDDEN)),
    ("indexer.compressor.wgate.weight", "compressor.indexer.gate_proj.weight", (256, HIDDEN)),
    ("indexer.compressor.ape", "compressor.indexer.position_bias", (4, 256)),
    ("indexer.compressor.norm.weight", "compressor.indexer.kv_norm.weight", (128,)),
    ("indexer.wq_b.weight", "compressor.indexer.q_b_proj.weight", (HEADS * 128, RANK)),
    ("indexer.weights_proj.weight", "compressor.indexer.scorer.weights_proj.weight", (HEADS, HIDDEN)),
]
NAMES = [name for name, _, _ in TENSORS]


def random_weights(ratio=4):
    """By DeepSeek's names within the layer. Every float dtype holds these values exactly."""
    generator = torch.Generator().manual_seed(1)
    shapes = {
        name: shape for name, _, shape in TENSORS if ratio == 4 or ("compressor" not in name and "indexer" not in name)
    }
    if ratio == 128:
        shapes |= {f"compressor.{name}.weight": (512, HIDDEN) for name in ("wkv", "wgate")}
        shapes |= {"compressor.ape": (128, 512), "compressor.norm.weight": (512,)}
    return {name: torch.randint(-100, 101, shape, generator=generator) / 512 for name, shape in shapes.items()}


def named(weights, prefix=f"layers.{LAYER}.attn."):
    renamed = {ours: theirs for ours, theirs, _ in TENSORS} if "self_attn" in prefix else {}
    return {prefix + renamed.get(name, name): value for name, value in weights.items()}


def every_kind():
    """Layers 0, 2 and 3 of `CONFIG`."""
    layers = {0: 0, LAYER: 4, 3: 128}
    return {k: v for n, ratio in layers.items() for k, v in named(random_weights(ratio), f"layers.{n}.attn.").items()}


def write(folder, tensors=None, config=CONFIG, shards=1, index=True):
    folder.mkdir(exist_ok=True)
    tensors = named(random_weights()) if tensors is None else tensors
    files = [f"model-{n + 1}-of-{shards}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    weight_map = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file)
    if shards > 1 and index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder
