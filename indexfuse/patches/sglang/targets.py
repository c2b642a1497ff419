"""Where SGLang keeps the modules and classes that patches touch. Those that have moved are in `releases`."""

_LAYERS = "sglang.srt.layers"
_ATTENTION = f"{_LAYERS}.attention"

PARSER = "sglang.srt.server_args:ServerArgs.add_cli_args"
RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
ATTACH_STORAGE = "sglang.srt.managers.scheduler:Scheduler.attach_hicache_storage_wrapped"
# Called once, after the last dummy batch.
READY = "sglang.srt.managers.scheduler:Scheduler.get_init_info"
IDLE = "sglang.srt.managers.scheduler:Scheduler.on_idle"
RAY_MODULE = "sglang.srt.ray.engine"
RAY_ACTOR = f"{RAY_MODULE}:_create_scheduler_actor"
DETERMINISTIC_ARGUMENTS = "sglang.srt.arg_groups.attention_hook:handle_deterministic_inference"

DSA_MODULE = f"{_ATTENTION}.dsa.dsa_indexer"
DSA_INDEXER = f"{DSA_MODULE}:Indexer"
DSA_GRAPH_BREAK = f"{DSA_MODULE}:bcg_dsa_indexer_prefill_split"
DSA_METADATA = f"{_ATTENTION}.dsa.dsa_indexer_metadata:DSAIndexerMetadata"
DSA_TOP_K = f"{_ATTENTION}.dsa.dsa_topk_backend:DSATopKBackend.topk_transform"
DSA_ROCM_TOP_K = f"{_ATTENTION}.dsa.dsa_indexer_hip:filter_topk_usable"
DSA_BACKEND_MODULE = f"{_ATTENTION}.dsa_backend"
DSA_BACKEND = f"{DSA_BACKEND_MODULE}:DeepseekSparseAttnBackend"
DSA_KEY_LOADER = "sglang.srt.models.deepseek_common.deepseek_weight_loader:_load_fused_indexer_wk"
DSA_POOL = "sglang.srt.mem_cache.memory_pool:DSATokenToKVPool"
MLA = "sglang.srt.models.deepseek_v2:DeepseekV2AttentionMLA"

V4_MODULE = f"{_ATTENTION}.dsv4.indexer"
V4_BACKEND = f"{V4_MODULE}:C4IndexerBackendMixin"
V4_ATTENTION_BACKEND = f"{_ATTENTION}.deepseek_v4_backend:DeepseekV4AttnBackend"
V4_FORWARD = f"{V4_BACKEND}.forward_c4_indexer"

QSA_MODULE = f"{_ATTENTION}.qsa.qsa_indexer"
QSA_INDEXER = f"{QSA_MODULE}:QSAIndexer"
QSA_METADATA = f"{_ATTENTION}.qsa.metadata:QSAIndexerMetadata"
QSA_COMPRESS = f"{QSA_INDEXER}.update_key_state_and_compress"
ATOMIC_MIX = f"{_LAYERS}.hyperconnection:fused_hc_mix_supported"

ATTENTION_KERNELS = "sglang.kernels.ops.attention"
