prepare: ["{python}", "{here}/tiny_moe.py", "{work}"]
serve: ["{work}", --device, cpu, --expert-parallel-size, "2", --moe-strategy, alltoall]
cases:
  - name: a short prompt
    path: /generate
    body: {input_ids: [300, 301, 302], sampling_params: {temperature: 0, max_new_tokens: 12}}
    checks: [output_ids]
  - name: a batch
    path: /v1/completions
    body: {prompt: [[400], [500, 501, 502, 503, 504, 505, 506, 507]], temperature: 0, max_tokens: 12, logprobs: 0}
    checks:
      - choices[*].text
      - {at: "choices[1].logprobs.token_logprobs", compare: cosine}
