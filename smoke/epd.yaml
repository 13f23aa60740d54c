serve: [HuggingFaceTB/SmolVLM-256M-Instruct, --device, cpu, --topology, epd]
cases:
  - name: a red image
    path: /v1/chat/completions
    body:
      messages:
        - role: user
          content:
            - type: image_url
              image_url:
                url: data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAIAAABLbSncAAAAFElEQVR4nGO8IyLCgA0wYRUdtBIA0OgBFI+iBHoAAAAASUVORK5CYII=
            - {type: text, text: "Which colour is this?"}
      mm_processor_kwargs: {do_image_splitting: false}
      temperature: 0
      max_tokens: 6
    checks: ["choices[0].message.content", usage.prompt_tokens]
  - name: text alone
    path: /v1/chat/completions
    body:
      messages: [{role: user, content: "What is the capital of France?"}]
      temperature: 0
      max_tokens: 4
    checks: ["choices[0].message.content"]
