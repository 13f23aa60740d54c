serve: [HuggingFaceTB/SmolLM2-135M-Instruct, --device, cpu, --quantization, fp8]
cases:
  - name: chat
    path: /v1/chat/completions
    body:
      messages: [{role: user, content: "What is the capital of France?"}]
      temperature: 0
      max_tokens: 7
    checks: ["choices[0].message.content"]
  - name: logprobs
    path: /v1/completions
    body: {prompt: "One, two, three,", temperature: 0, max_tokens: 4, logprobs: 0, echo: true}
    checks:
      - {at: "choices[0].logprobs.token_logprobs", compare: numeric, tolerance: 0.01}
