"""Qwen2-Audio and Qwen3-ASR."""

import math

import numpy as np
from numpy.typing import NDArray

from herder.core.errors import InvalidRequest
from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.log_mel import LogMel
from herder.media.families.options import Options
from herder.media.families.tensors import Floats, side_tensor


class _WhisperStyle(Family):
    reserved: tuple[str, str, str]
    """The start, the placeholder and the end."""

    def __init__(self, checkpoint: Checkpoint, longest_seconds: int) -> None:
        self._log_mel = LogMel(checkpoint.audio)
        self.sample_rate = self._log_mel.rate
        self._longest = longest_seconds * self.sample_rate
        self._placeholder = self.reserved[1]
        self.anchors = {"audio": Anchor(self._placeholder, self._placeholder, "".join(self.reserved))}
        self.defaults = {"audio": Options()}

    def _check(self, samples: NDArray[np.float32], fewest: int) -> None:
        rate = self.sample_rate
        if not fewest <= len(samples) <= self._longest:
            raise InvalidRequest(
                f"The audio lasts {len(samples) / rate:.3f} s; {self.name} takes from {fewest / rate:.3f} to "
                f"{self._longest // rate} s"
            )
        if not np.isfinite(samples).all():
            raise InvalidRequest("The audio has samples that are not finite numbers")


class Qwen2Audio(_WhisperStyle):
    """Every sound is padded to the encoder's one window. A longer one is refused, not cut."""

    name = "Qwen2-Audio"
    reserved = ("<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, int(checkpoint.audio.get("chunk_length", 30)))

    def audio(self, samples: NDArray[np.float32], options: Options) -> Features:
        self._check(samples, fewest=2 * self._log_mel.hop + 1)
        spectrum = self._log_mel.of(np.pad(samples, (0, self._longest - len(samples))))
        frames = math.ceil(len(samples) / self._log_mel.hop)
        return Features(
            encoder_input=Floats(spectrum[None]),
            encoder_key="input_features",
            expansion=Expansion(((self._placeholder, (frames + 1) // 4),)),
            side_tensors={"feature_attention_mask": side_tensor([np.arange(spectrum.shape[1]) < frames])},
        )


class Qwen3Asr(_WhisperStyle):
    """The encoder reads chunks of 100 frames, and makes a token of each 8 frames begun in one."""

    name = "Qwen3-ASR"
    reserved = ("<|audio_start|>", "<|audio_pad|>", "<|audio_end|>")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, longest_seconds=1200)
        self._chunk = 2 * int(checkpoint.audio.get("n_window", 50))
        self._padded_to = int(checkpoint.audio.get("min_length", 8000))

    def audio(self, samples: NDArray[np.float32], options: Options) -> Features:
        self._check(samples, fewest=self._log_mel.hop)
        spectrum = self._log_mel.of(np.pad(samples, (0, max(self._padded_to - len(samples), 0))))
        frames = spectrum.shape[1]
        chunks, rest = divmod(frames, self._chunk)
        tokens = chunks * math.ceil(self._chunk / 8) + math.ceil(rest / 8)
        spectrum = np.pad(spectrum, ((0, 0), (0, -frames % self._chunk)))
        sides = {
            "feature_attention_mask": side_tensor([np.arange(spectrum.shape[1]) < frames]),
            "audio_feature_lengths": side_tensor([frames]),
        }
        return Features(
            encoder_input=Floats(spectrum[None]),
            encoder_key="input_audio_features",
            expansion=Expansion(((self._placeholder, tokens),)),
            side_tensors=sides,
            cpu_keys=frozenset(sides),
        )
