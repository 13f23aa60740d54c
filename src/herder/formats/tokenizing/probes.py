"""Texts on which tokenizers tend to disagree."""

from collections.abc import Sequence

_TEXTS = (
    "",
    " ",
    "\n",
    "Hello, world! It's John's; we'LL see, I'M sure they'Ve 'd 'ſ gone.",
    "  two leading, three   inner, trailing  ",
    "a\tb\r\nc\n\n\nd \n \n\te\x0b\x0c\x1c\x1f\x85\xa0f\u2003\u2028\u3000 g\u180e \u200b\ufeffh\x00\x7f",
    "0 12 345 6789 1,234.50e-7 x2y  3\n\n4 \t5 0x1F ٣٤٥ ½ Ⅻ ²³ １２３４ 12345678901234567890",
    'def f(x):\n\tif x >= 1:\n        return {"k": [x**2]}  # ok/\n\n//\n</a></b>\\n',
    "HTTPServerError camelCase snake_case ǅ İstanbul STRAẞE ΟΔΥΣΣΕΎΣ",
    "é e\u0301 Å A\u030a \u212b ﬁ ｆｕｌｌ ㌔ 한 \u1112\u1161\u11ab q\u0323\u0307 \u0301",
    "你好，世界。漢字abcかなカナー々〇 안녕하세요 값 鱻 𠮷 Привет مرحبا שָׁלוֹם नमस्ते สวัสดี",
    "🧪 👩‍👩‍👧‍👦 🇫🇷 ❤️ 👍🏽\ufffd\ue000\U0010ffff ▁ ▁▁a Ġ Ċ <0x41>",
    " " * 70 + "a" * 300 + "\n" * 40 + "=" * 130 + "ab" * 90 + " " * 33,
)
_AROUND_TOKEN = ("{0}", "{0}{0}", "a{0}b{0}", " {0} a {0} ", "a  {0}  b\n{0}\n\nc", "<{0}> 1{0}é")
_SAMPLED_TOKENS = 24


def probe_texts(added_tokens: Sequence[str], unusual_tokens: Sequence[str] = ()) -> list[str]:
    """`unusual_tokens` have matching rules of their own, so they are probed ahead of the rest."""
    step = len(added_tokens) // _SAMPLED_TOKENS + 1
    sample = list(dict.fromkeys([*unusual_tokens[:_SAMPLED_TOKENS], *added_tokens[::step]]))
    texts = [*_TEXTS, " ".join(_TEXTS), "x".join(added_tokens)]
    for token in sample:
        texts += [frame.format(token) for frame in _AROUND_TOKEN]
        texts.append(f"{token[:-1]} {token.upper()}{token[1:]}")
    # The same segments first, last and between tokens, as a cache would meet them.
    texts += [token.join(_TEXTS[3:] + _TEXTS) + token for token in sample[:1] + sample[-1:]]
    return texts
