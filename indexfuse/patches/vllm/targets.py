"""Where vLLM keeps the modules and classes that patches touch. Those that have moved are in `releases`."""

ARGUMENTS = "vllm.engine.arg_utils:EngineArgs"
WORKER = "vllm.v1.worker.gpu_worker:Worker"
# Workers take their steps in these, except in the caller's own process and on the first Ray executor.
LOOPS = (
    "vllm.v1.executor.multiproc_executor:WorkerProc.worker_busy_loop",
    "vllm.v1.engine.core:EngineCoreProc.run_busy_loop",
    "vllm.v1.engine.core:DPEngineCoreProc.run_busy_loop",
)
METRICS_MODULE = "vllm.entrypoints.serve.instrumentator.metrics"
# Every worker has this method, with the plugin or without, and nothing reads its result.
METRICS_RPC = "check_health"
RESCALE = "vllm.distributed.elastic_ep.elastic_execute:ElasticEPScalingExecutor.prepare_reconfiguration"
# The model, its speculators and DeepSeek-V4.1's replay layers all capture through this method.
CAPTURE = "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.capture"
# Where a batch's metadata is first made. What backends derive from it (local, cross and pooled
# attention) has bounds of its own, so the class itself is left alone.
METADATA_MAKERS = ("vllm.v1.worker.gpu.attn_utils", "vllm.v1.worker.gpu.model_states.encoder_only")

SCORING_MODULE = "vllm.model_executor.layers.sparse_attn_indexer"
TOP_K = "vllm.model_executor.layers.indexer_topk:SparseIndexerTopk"
PREFILL_TOP_K_OP = "vllm._custom_ops:top_k_per_row_prefill"
AITER_OPS = "vllm._aiter_ops:rocm_aiter_ops"
AITER_PREFILL_TOP_K = "vllm.v1.attention.ops.rocm_aiter_mla_sparse:_launch_aiter_top_k_per_row_prefill"
SEQUENCE_PACKER = "vllm.v1.attention.ops.common:PackSeqTritonKernel"

DSA_PACKAGE = "vllm.models.deepseek_v32"
DSA_MODULE = f"{DSA_PACKAGE}.attention"
DSA_ATTENTION = f"{DSA_MODULE}:DeepseekV32Attention"
MLA_BACKENDS = "vllm.v1.attention.backends.mla"
INDEXER_METADATA_BUILDER = f"{MLA_BACKENDS}.indexer:DeepseekV32IndexerMetadataBuilder.build"
FLASH_ATTENTION_MODULE = f"{MLA_BACKENDS}.flashattn_mla_sparse"
FLASH_ATTENTION = f"{FLASH_ATTENTION_MODULE}:FlashAttnMLASparse"
FLASH_MLA = f"{MLA_BACKENDS}.flashmla_sparse:FlashMLASparse"
SPARSE_BUILDER = "vllm.model_executor.layers.attention.sparse_mla_attention:SparseMLACommonMetadataBuilder"
GROUPED_ROUTING = "vllm.model_executor.layers.fused_moe.router.grouped_topk_router:grouped_topk"

V4_PACKAGE = "vllm.models.deepseek_v4"
V4_SCORING_OP = f"{SCORING_MODULE}:SparseAttnIndexer.forward_cuda"
V4_QUERIES = f"{V4_PACKAGE}.attention:fused_indexer_q_rope_quant"
V4_ENDS_A_GROUP = f"{V4_PACKAGE}.compressor:_get_c128_boundary"

QSA_PACKAGE = "vllm.models.qwen4_exp.nvidia"
QSA_INDEXER = f"{QSA_PACKAGE}.qsa_indexer:QSAIndexer"
QSA_OPS = f"{QSA_PACKAGE}.ops.qsa_indexer"
QSA_DECODE = f"{QSA_OPS}:qsa_select_paged_decode"
