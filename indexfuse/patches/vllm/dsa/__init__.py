"""DeepSeek-V3.2 and GLM-5.x in vLLM."""
