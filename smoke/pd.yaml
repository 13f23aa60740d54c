serve: [HuggingFaceTB/SmolLM2-135M-Instruct, --device, cpu, --topology, pd]
cases:
  - name: chat
    path: /v1/chat/completions
    body: &question
      messages: [{role: user, content: "What is the capital of France?"}]
      temperature: 0
      max_tokens: 7
    checks: ["choices[0].message.content", usage.prompt_tokens]
  - name: streamed messages
    path: /v1/messages
    body: {<<: *question, stream: true}
    checks: [{at: "events[*].delta.text", joined: true}]
  - name: prompt logprobs
    path: /v1/completions
    body: {prompt: "One, two, three,", temperature: 0, max_tokens: 4, logprobs: 0, echo: true}
    checks:
      - choices[0].text
      - {at: "choices[0].logprobs.token_logprobs", compare: numeric, tolerance: 0.01}
  - name: seeded samples
    path: /v1/completions
    body: {prompt: "The sheep", temperature: 0.8, seed: 7, n: 2, max_tokens: 6}
    checks: ["choices[*].text"]
