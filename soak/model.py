"""The simulated model: its files, how its workers call a tool, and what it must answer."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image
from tokenizers import Tokenizer

from herder.sim.answer import embedding_of, expected_text
from herder.sim.script import Piece, Reply, SimCall
from herder.sim.tokenizer import load_tokenizer
from herder.sim.vocabulary import write_tokenizer
from herder.wire.batches import ReceivedItem
from herder.wire.tensors import to_array

TOOL = "look_up"
TOOLS_HEAD = "<|im_start|>system\nTools:"
ANSWER_HEAD = "<|im_start|>assistant\n"
VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = (
    "{% if tools %}" + TOOLS_HEAD + "{% for tool in tools %} {{ tool.function.name }}{% endfor %}\n"
    'Call one as <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call><|im_end|>\n{% endif %}'
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content or [] %}{% if 'text' in part %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}" + ANSWER_HEAD + "{% endif %}"
)
PIXELS_A_TOKEN = 32
PREPROCESSOR = {
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "size": {"shortest_edge": PIXELS_A_TOKEN**2, "longest_edge": 256 * PIXELS_A_TOKEN**2},
}


@dataclass(frozen=True)
class Picture:
    """Its red follows from its size, so that a worker can check the pixels without knowing the request."""

    tokens: int
    green: int

    @property
    def base64_png(self) -> str:
        size, file = (PIXELS_A_TOKEN * self.tokens, PIXELS_A_TOKEN), io.BytesIO()
        Image.new("RGB", size, (_red(self.tokens), self.green, 0)).save(file, "PNG")
        return base64.b64encode(file.getvalue()).decode()

    @property
    def url(self) -> str:
        return f"data:image/png;base64,{self.base64_png}"


def _red(tokens: int) -> int:
    return tokens * 19 % 256


def pixels_are_right(item: ReceivedItem) -> bool:
    values = to_array(item.encoder_input).reshape(-1, 3, 2 * 16 * 16)
    return bool(abs((values[:, 0] + 1) * 127.5 - _red(len(values) // 4)).max() < 0.5)


@dataclass(frozen=True)
class Question:
    model: str
    text: str
    tokens: int
    stream: bool
    tools: bool = False
    picture: Picture | None = None
    earlier: tuple[str, str] | None = None
    """A question and its answer, which the gateway has stored."""


@dataclass
class Answer:
    text: str = ""
    tool: str = ""
    arguments: str = ""
    tokens: int | None = None
    """By the usage. Not compared for a tool call."""
    vector: Sequence[float] = ()


class Model:
    def __init__(self, folder: Path) -> None:
        write_tokenizer(folder)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(list(VISION_TOKENS.values()))
        tokenizer.save(str(folder / "tokenizer.json"))
        ids = {name: tokenizer.token_to_id(token) for name, token in VISION_TOKENS.items()}
        (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_vl", "vision_config": {}} | ids))
        (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        self.folder = folder
        self._tokenizer = load_tokenizer(folder, None)

    def embedding(self, question: Question) -> Answer:
        return Answer(vector=embedding_of(self._tokenizer.encode(question.text)))

    def continuation(self, question: Question) -> Answer:
        return Answer(self._words(question.text, question.tokens), tokens=question.tokens)

    def chat_answer(self, question: Question, sees: bool) -> Answer:
        """A simulated HTTP worker does not see: it leaves pictures out of its prompt."""
        text = question.text
        if question.picture and sees:
            text = f"<|vision_start|>{'<|image_pad|>' * question.picture.tokens}<|vision_end|>{text}"
        turns = zip(("user", "assistant", "user"), (*(question.earlier or ()), text), strict=False)
        messages = [{"role": role, "content": content} for role, content in turns]
        tools = [{"function": {"name": TOOL}}] * question.tools
        prompt = self._tokenizer.decode(self._tokenizer.encode_chat(messages, tools=tools))
        if question.tools:
            return Answer(tool=TOOL, arguments=self._arguments(prompt))
        return Answer(self._words(prompt, question.tokens), tokens=question.tokens)

    def respond(self, call: SimCall) -> Reply | None:
        """Calls the tool whenever it is offered, going on from where a lost worker stopped."""
        if not (prompt := call.prompt).startswith(TOOLS_HEAD):
            return None
        asked, _, said = prompt.rpartition(ANSWER_HEAD)
        arguments = self._arguments(asked + ANSWER_HEAD)
        if call.path == "/v1/chat/completions":
            functions = [{"name": TOOL, "arguments": ""}, *({"arguments": each} for each in _cut(arguments))]
            calls: list[dict[str, object]] = [{"index": 0, "function": each} for each in functions]
            calls[0] |= {"id": "call_0", "type": "function"}
            deltas: list[Piece] = [{"tool_calls": [each]} for each in calls]
            return Reply(deltas, "tool_calls")
        whole = f'<tool_call>\n{{"name": "{TOOL}", "arguments": {arguments}}}\n</tool_call>'
        return Reply(_cut(whole.removeprefix(said)))

    def _arguments(self, prompt: str) -> str:
        return json.dumps({"words": self._words(prompt, 4)})

    def _words(self, prompt: str, count: int) -> str:
        return expected_text(prompt, count, tokenizer=self._tokenizer)


def _cut(text: str) -> list[str]:
    return [text[start : start + 5] for start in range(0, len(text), 5)]
