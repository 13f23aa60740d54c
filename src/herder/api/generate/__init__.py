"""SGLang's native `/generate` API."""
