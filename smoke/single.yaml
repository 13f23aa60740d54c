serve: [HuggingFaceTB/SmolLM2-135M-Instruct, --device, cpu]
cases:
  - name: chat
    path: /v1/chat/completions
    body: &question
      messages: [{role: user, content: "What is the capital of France?"}]
      temperature: 0
      max_tokens: 7
    checks: ["choices[0].message.content", usage.prompt_tokens]
  - name: streamed chat
    path: /v1/chat/completions
    body: {<<: *question, stream: true}
    checks: [{at: "events[*].choices[0].delta.content", joined: true}]
  - name: messages
    path: /v1/messages
    body: *question
    checks: ["content[0].text", stop_reason]
  - name: responses
    path: /v1/responses
    body: {input: "Name one colour.", temperature: 0, max_output_tokens: 16, store: false}
    checks: ["output[0].content[0].text"]
  - name: logprobs
    path: /v1/completions
    body: {prompt: "One, two, three,", temperature: 0, max_tokens: 4, logprobs: 0, echo: true}
    checks:
      - choices[0].text
      - {at: "choices[0].logprobs.token_logprobs", compare: numeric, tolerance: 0.01}
  - name: seeded samples
    path: /v1/completions
    body: {prompt: "The sheep", temperature: 0.8, seed: 7, n: 2, max_tokens: 6}
    checks: ["choices[*].text"]
  - name: beams
    path: /v1/completions
    body: {prompt: "The sheep", beam_width: 3, n: 2, max_tokens: 5}
    checks: ["choices[*].text"]
  - name: structured output
    path: /v1/chat/completions
    body:
      <<: *question
      max_tokens: 40
      response_format:
        type: json_schema
        json_schema:
          name: answer
          schema: &answer
            {type: object, properties: {city: {enum: [Paris, Rome]}}, required: [city], additionalProperties: false}
    checks: [{at: "choices[0].message.content", compare: schema, schema: *answer}]
  - name: unknown model
    path: /v1/chat/completions
    body: {<<: *question, model: nobody}
    status: 404
    checks: [error.code]
