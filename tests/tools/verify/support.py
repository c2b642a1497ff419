import json

from indexfuse.tools.models import small as models

TOP_K = 64
TINY = {"hidden_size": 256, "q_lora_rank": 128, "index_n_heads": 16, "index_topk": TOP_K}


def tiny_config(name="deepseek-v3.2", **options):
    config = models.small_config(models.find_config(name), **options)
    return config | TINY | {"max_position_embeddings": 8192}


def write_config(folder, config, without=()):
    path = folder / "config.json"
    path.write_text(json.dumps({key: value for key, value in config.items() if key not in without}))
    return path
