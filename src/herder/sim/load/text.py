"""A prompt as text, with one word for each token."""

from herder.sim.load.prompts import Prompt

# After a space, each is one token for the simulator's tokenizer, and for real ones such as GPT-2's.
WORDS = (
    *("data", "java", "lava", "logo", "mini", "mono", "nano", "para"),
    *("saga", "situ", "soda", "solo", "tuna", "vari", "visa", "vivo"),
)


def spell(prompt: Prompt) -> str:
    return " ".join(map(WORDS.__getitem__, prompt.symbols(len(WORDS)).tolist()))
