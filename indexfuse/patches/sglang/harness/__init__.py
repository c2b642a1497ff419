"""SGLang's driver, probes and baselines, for the tools. No server imports this."""
