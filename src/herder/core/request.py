"""What the caller wants, in no dialect's terms."""

from typing import Any, Literal

from msgspec import Struct, field

from herder.core.tool_servers import ServedTools


class Text(Struct):
    text: str


class Reasoning(Struct):
    text: str


class ToolCall(Struct):
    id: str
    name: str
    arguments: str
    """JSON text, as the caller sent it. It may be malformed."""
    server: str | None = None
    """The label of its tool's server, if the gateway ran it."""


class MediaRef(Struct):
    modality: Literal["image", "video", "audio"]
    url: str
    options: dict[str, Any] | None = None
    """The part's own preprocessing options, such as `detail` or `fps`."""


Part = Text | Reasoning | ToolCall | MediaRef


class Message(Struct):
    role: str
    """`system`, `developer`, `user`, `assistant`, `tool`, or one that only the model's template knows."""
    parts: list[Part]
    name: str | None = None
    tool_call_id: str | None = None

    def plain_text(self) -> str | None:
        """Its one text, if it has nothing else, as most of a long conversation's messages do."""
        parts = self.parts
        if len(parts) == 1 and type(parts[0]) is Text and self.name is None and self.tool_call_id is None:
            return parts[0].text
        return None


class Tool(Struct):
    definition: dict[str, Any]
    """`name`, `description`, `parameters` and `strict`, in the caller's key order, which templates print."""

    @property
    def name(self) -> str:
        return str(self.definition["name"])

    @property
    def parameters(self) -> dict[str, Any]:
        return self.definition.get("parameters") or {}


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    names: tuple[str, ...] | None = None
    """The tools that may be called, if not all. A named choice is `required` with one name."""
    parallel: bool = True


ConstraintKind = Literal["json_object", "json_schema", "regex", "grammar", "choice", "structural_tag"]


class Constraint(Struct, frozen=True):
    kind: ConstraintKind
    value: str = ""
    """The pattern or grammar; JSON text for a schema, a structural tag or a list of choices."""
    name: str = "response"
    description: str | None = None
    """A schema's name and purpose, which constrain nothing. A hosted model reads them."""


class Beams(Struct, frozen=True, kw_only=True):
    widths: tuple[int, ...]
    """At the first step, the second and so on. The last holds from there on."""
    results: int = 1
    length_penalty: float = 1.0
    """Finished beams are ranked by their logprob over their length to this power."""
    stopping: Literal["early", "likely", "never"] = "likely"
    """With enough beams finished: at once, when no better one is likely, or when none is possible."""

    def width_at(self, step: int) -> int:
        return self.widths[min(step, len(self.widths) - 1)]


class Sampling(Struct, kw_only=True):
    """How one choice is drawn. None leaves a value to the model's defaults."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    """0 turns it off."""
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    max_tokens: int | None = None
    min_tokens: int = 0
    seed: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None
    """How many alternatives to give beside each token's own logprob; None gives no logprobs."""
    prompt_logprobs: int | None = None
    logprobs_mode: Literal["raw", "filtered"] | None = None
    """The model's own distribution, or the one that is drawn from. If set, choices report their sum."""
    beams: Beams | None = None


class Decoding(Struct, frozen=True, kw_only=True):
    """How token ids become the caller's text. The gateway applies these itself."""

    stop: tuple[str, ...] = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    token_ids: bool = False
    """Whether the sink is told the generated ids too."""


class Templating(Struct, frozen=True, kw_only=True):
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    """None adds them to plain prompts only, since a template writes its own."""
    reasoning_effort: str | None = None
    variables: dict[str, Any] | None = None


class MediaOptions(Struct, frozen=True):
    """How all of a request's media is preprocessed."""

    processor: dict[str, Any] | None = None
    """`mm_processor_kwargs`."""
    io: dict[str, Any] | None = None
    """`media_io_kwargs`, by modality."""


class Request(Struct, kw_only=True):
    model: str | None
    """None stands for the fleet's only model."""
    messages: list[Message] = field(default_factory=list)
    prompts: list[str | list[int]] = field(default_factory=list)
    """Plain prompts in place of messages. Choice `i * n + j` is sample j of prompt i."""
    n: int = 1
    stream: bool = False
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    served: ServedTools | None = None
    """The tools that the gateway runs itself. Only the tool loop reads this."""
    constraint: Constraint | None = None
    sampling: Sampling = field(default_factory=Sampling)
    decoding: Decoding = Decoding()
    templating: Templating = Templating()
    media_options: MediaOptions = MediaOptions()
    relay_only: tuple[str, ...] = ()
    """Parameters that change the answer and have no place above. Only relaying the body honours them."""
    unknown_fields: int = 0

    @property
    def choices(self) -> int:
        return self.n * (len(self.prompts) or 1)

    def media(self) -> list[tuple[Message, MediaRef]]:
        return [(each, part) for each in self.messages for part in each.parts if isinstance(part, MediaRef)]

    def name_of(self, ref: MediaRef) -> str:
        """Such as `Image 2`: its place among its kind, which is the same in every dialect."""
        alike = [part for _, part in self.media() if part.modality == ref.modality]
        number = next(number for number, part in enumerate(alike, 1) if part is ref)
        return f"{ref.modality.capitalize()} {number}"
