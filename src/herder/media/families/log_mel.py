"""Whisper's log-mel spectrogram."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from herder.media.families.checkpoint import Config

_TOP_HERTZ = 8000
_DECADES_KEPT = 8
_FRAMES_AT_A_TIME = 1024
# Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


class LogMel:
    def __init__(self, config: Config) -> None:
        self.rate = int(config.get("sampling_rate", 16_000))
        self.hop = int(config.get("hop_length", 160))
        self._bins = int(config.get("feature_size", 128))
        self._window = int(config.get("n_fft", 400))

    def of(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        """`[bins, len(samples) // hop]`."""
        mirrored = np.pad(samples, self._window // 2, mode="reflect")
        frames = sliding_window_view(mirrored, self._window)[:: self.hop][:-1]
        taper, filters = np.hanning(self._window + 1)[:-1], self._filters()
        result = np.empty((self._bins, len(frames)), np.float32)
        for start in range(0, len(frames), _FRAMES_AT_A_TIME):
            block = slice(start, start + _FRAMES_AT_A_TIME)
            power = np.abs(np.fft.rfft(frames[block] * taper)) ** 2
            result[:, block] = np.log10(np.maximum(filters @ power.T, 1e-10))
        np.maximum(result, result.max() - _DECADES_KEPT, out=result)
        result += 4
        result /= 4
        return result

    def _filters(self) -> NDArray[np.float64]:
        """Triangles of equal area, evenly spaced in mels."""
        mels = np.linspace(0, _KNEE_MELS + np.log(_TOP_HERTZ / _KNEE_HERTZ) / _LOG_STEP, self._bins + 2)
        relative = np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS)))
        edges = _KNEE_HERTZ * relative[:, None]
        low, peak, high = edges[:-2], edges[1:-1], edges[2:]
        hertz = np.fft.rfftfreq(self._window, 1 / self.rate)
        triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(min=0)
        return np.asarray(triangles * 2 / (high - low), np.float64)
